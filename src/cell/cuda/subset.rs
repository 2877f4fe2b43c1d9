//! Fits a kernel file to the emulator: names what it lacks, and rewrites the one construct that no macro can.

use super::{declarations::code_only, expression::tokens};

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

/// `LINE: ` and the first construct that the emulator lacks on a line that the compiler blamed. Asking the compiler
/// first spares a word that is the user's own name, or that an `#if` leaves out.
pub fn missing(text: &str, is_blamed: impl Fn(usize) -> bool) -> Option<String> {
    let code = code_only(text);
    text.lines().zip(code.lines()).zip(1..).find_map(|((line, code), number)| {
        let header = line.split(['<', '>', '"']).nth(1).filter(|_| line.trim_start().starts_with('#'));
        header.into_iter().chain(tokens(code).map(|token| token.1)).find_map(|word| {
            let spaced = format!("{word} ");
            let (_, what) = MISSING.iter().find(|(starts, _)| starts.iter().any(|start| spaced.starts_with(start)))?;
            is_blamed(number).then(|| format!("{number}: the emulator lacks {what} (`{word}`); this file needs a GPU"))
        })
    })
}

/// The text to compile for the CPU, line for line.
pub fn for_emulator(text: &str) -> String {
    let code = code_only(text);
    let words: Vec<(usize, &str)> = tokens(&code).collect();
    // `extern __shared__ T name[];` would need a definition for each name, so it becomes a pointer.
    let mut rewritten = text.to_owned();
    for statement in words.split_inclusive(|word| word.1 == ";").rev() {
        let find = |pair| statement.windows(2).rposition(|found| [found[0].1, found[1].1] == pair);
        let (Some(start), Some(bracket), Some(&(end, ";"))) =
            (find(["extern", "__shared__"]).or(find(["__shared__", "extern"])), find(["[", "]"]), statement.last())
        else {
            continue;
        };
        // With no type or no name, it is left for the compiler to refuse.
        let Some([(kind_at, _), .., (name_at, name)]) = statement.get(start + 2..bracket) else { continue };
        let (kind, inner_sizes) = (&code[*kind_at..*name_at], &code[statement[bracket + 1].0 + 1..end]);
        let pointer = format!("{kind}(*const {name}){inner_sizes} = (decltype({name}))lltm_emulator_dynamic_shared()");
        let place = statement[start].0..end;
        let lost_lines = code[place.clone()].matches('\n').count() - pointer.matches('\n').count();
        rewritten.replace_range(place, &(pointer + &"\n".repeat(lost_lines)));
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use super::{for_emulator, missing};

    #[test]
    fn dynamic_shared_memory_becomes_a_pointer_and_lines_stay() {
        let pointer = "float (*const tile)[33] = (decltype(tile))lltm_emulator_dynamic_shared()";
        assert_eq!(for_emulator("{ extern\n__shared__ float tile[][33]; }"), format!("{{ {pointer}\n; }}"));
        assert_eq!(for_emulator("__shared__ extern float tile[][33];"), format!("{pointer};"));
        for untouched in ["extern __shared__ float s[]", "extern __shared__ [];", "// extern __shared__ T s[];"] {
            assert_eq!(for_emulator(untouched), untouched);
        }
    }

    #[test]
    fn only_a_blamed_line_is_named() {
        let text = "// #include <mma.h>\nint cub;\n# include<cuda_fp16.h>\n";
        assert!(missing(text, |line| line != 2).unwrap().starts_with("3: the emulator lacks half precision"));
        assert_eq!(missing(text, |line| line == 1), None);
    }
}
