//! Fits a kernel file to the emulator: names what it lacks, and rewrites the one construct that no macro can.

use super::{
    declarations::{code_only, line_of},
    expression::tokens,
};

/// Starts of words, and what they belong to.
const MISSING: [(&[&str], &str); 8] = [
    (&["asm ", "__asm"], "inline PTX"),
    (&["wmma ", "nvcuda ", "mma.h"], "tensor cores"),
    (&["cooperative_groups"], "cooperative groups"),
    (&["__half", "half2 ", "__nv_bfloat", "cuda_fp16.h", "cuda_bf16.h"], "half precision"),
    (&["__threadfence"], "memory fences"),
    (&["tex1D", "tex2D", "tex3D", "cudaTextureObject_t "], "textures"),
    (&["cub ", "cub/", "thrust ", "thrust/", "cuda/", "__pipeline_", "cuda_pipeline.h"], "CUDA's C++ libraries"),
    (&["__match_", "__reduce_"], "warp match and reduce functions"),
];

/// The text to compile for the CPU, line for line. An error starts with `LINE: `.
pub fn for_emulator(text: &str) -> Result<String, String> {
    let code = code_only(text);
    let words: Vec<(usize, &str)> = tokens(&code).collect();
    let headers = text
        .match_indices("#include <")
        .map(|(offset, start)| (offset, text[offset + start.len()..].split(['>', '\n']).next().unwrap_or_default()));
    for (offset, word) in headers.chain(words.iter().copied()) {
        let spaced = format!("{word} ");
        if let Some((_, what)) = MISSING.iter().find(|(starts, _)| starts.iter().any(|start| spaced.starts_with(start)))
        {
            return Err(format!(
                "{}: the emulator lacks {what} (`{word}`); this file needs a GPU",
                line_of(text, offset)
            ));
        }
    }

    // `extern __shared__ T name[];` would need a definition for each name, so it becomes a pointer.
    let mut rewritten = text.to_owned();
    let starts = words.windows(2).enumerate().filter(|(_, pair)| (pair[0].1, pair[1].1) == ("extern", "__shared__"));
    for (index, _) in starts.rev() {
        let statement = words[index..].split_inclusive(|word| word.1 == ";").next().unwrap_or_default();
        let Some(bracket) = statement.windows(2).position(|pair| (pair[0].1, pair[1].1) == ("[", "]")) else {
            continue;
        };
        let ((name_at, name), end) = (statement[bracket - 1], statement[statement.len() - 1].0);
        let (kind, inner_sizes) =
            (&code[statement[2].0.min(name_at)..name_at], &code[statement[bracket + 1].0 + 1..end]);
        let pointer = format!("{kind}(*const {name}){inner_sizes} = (decltype({name}))lltm_emulator_dynamic_shared()");
        rewritten.replace_range(statement[0].0..end, &pointer);
    }
    Ok(rewritten)
}
