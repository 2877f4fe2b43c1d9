"""Trains a character-level language model on any text file, and then lets it write.

python examples/char_lm.py README.md
"""

import argparse
from pathlib import Path

import lltm
import torch
from torch import Tensor, nn

# It reads bytes, so that every encoding works.
SYMBOLS = 256
BATCH, WINDOW, EMBEDDING, STATE = 32, 16, 32, 128
WRITTEN_BYTES = 200
MOST_BYTES = 1 << 26


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, EMBEDDING)
        self.rnn = lltm.LLTM(EMBEDDING, STATE, num_layers=2, batch_first=True)
        self.head = nn.Linear(STATE, SYMBOLS)

    def forward(self, text: Tensor) -> Tensor:
        output, _ = self.rnn(self.embedding(text))
        scores: Tensor = self.head(output)
        return scores


def train(model: LanguageModel, text: Tensor, steps: int) -> None:
    """Each window starts from a zero state: with no forget gate, a state that is carried on grows without bound."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    windows = text.unfold(0, min(WINDOW + 1, len(text)), 1)
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].long()
        scores = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step in (1, steps) or step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


@torch.no_grad()
def write(model: LanguageModel, start: Tensor) -> bytes:
    text = start.long()
    for _ in range(WRITTEN_BYTES):
        text = torch.cat([text, torch.multinomial(model(text[-WINDOW:])[-1].softmax(0), 1)])
    return bytes(text.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help=f"its first {MOST_BYTES >> 20} MiB are used")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    try:
        with arguments.file.open("rb") as file:
            contents = bytearray(file.read(MOST_BYTES))
    except OSError as error:
        parser.error(str(error))
    if len(contents) < 2:
        parser.error(f"{arguments.file} has too little text to learn from")
    torch.manual_seed(0)
    text = torch.frombuffer(contents, dtype=torch.uint8).to(arguments.device)
    model = LanguageModel().to(arguments.device)
    train(model, text, arguments.steps)
    print("it writes:", ascii(write(model, text[:1]).decode(errors="replace")))


if __name__ == "__main__":
    main()
