//! The cases that `check` runs when it is given no shape.

use std::fmt;

use super::{INCOMING_NAMES, LltmOp, OUTPUT_NAMES, Values, generate};
use crate::{
    Result,
    cell::{Dtype, Shape},
    check::{Passes, Rigour, Trial},
};

/// Its rows are whole 16-byte vectors, so kernels take their aligned path.
const PACKED_SHAPE: Shape = Shape::new(5, 8, 12);
/// Small shapes get every variation. Between them, each size falls on, under and over the usual tiles.
const SMALL_SHAPES: [Shape; 9] = [
    Shape::new(1, 1, 1),
    Shape::new(3, 17, 5),
    Shape::new(2, 0, 3),
    PACKED_SHAPE,
    Shape::new(4, 6, 8),
    Shape::new(6, 4, 7),
    Shape::new(33, 9, 34),
    Shape::new(3, 5, 6).over(Some(4)),
    Shape::new(2, 4, 8).over(Some(1)),
];
/// Its gates fill several blocks, so it too gets every variation: a gradient that is wanted alone may have its own grid.
const WIDE_SHAPE: Shape = Shape::new(1, 3, 129);
const MEDIUM_SHAPES: [Shape; 4] =
    [Shape::new(16, 32, 128), Shape::new(7, 131, 127), WIDE_SHAPE, Shape::new(9, 12, 20).over(Some(7))];
/// More columns than a block has threads; more rows than a grid's y and z allow; and sums longer than any fixed buffer,
/// in rows that are whole vectors and in rows that are not.
const LARGE_SHAPES: [Shape; 4] =
    [Shape::new(2, 3, 1025), Shape::new(70_000, 1, 2), Shape::new(2, 4100, 4), Shape::new(3, 4099, 2)];
/// For kernels that run a whole sequence: states that need a larger block, and more than a block; aligned and not; and
/// more rows than a GPU has blocks, with a state that fits a block and with one that does not.
const SEQUENCE_SHAPES: [Shape; 5] = [
    Shape::new(3, 8, 72).over(Some(3)),
    Shape::new(9, 3, 131).over(Some(2)),
    Shape::new(2, 8, 136).over(Some(3)),
    Shape::new(530, 1, 2).over(Some(2)),
    Shape::new(181, 1, 130).over(Some(2)),
];
/// Each row tensor of the first, and the weights of the second, have nearly 2³² elements, so that a signed index is
/// negative throughout most of their second half. Only addresses are checked.
pub const HUGE_SHAPES: [Shape; 2] = [Shape::new(249_999_999, 16, 16), Shape::new(1, 4, 36_500)];
const CANDIDATES: [f64; 8] = [0.0, -2e-8, -1e-6, 0.1, 89.0, 1000.0, f64::INFINITY, f64::NAN];

#[derive(Debug, Clone, Copy)]
pub struct Recipe {
    pub shape: Shape,
    pub dtype: Dtype,
    pub values: Values,
    pub rigour: Rigour,
    /// The one output that has an incoming gradient, if they do not both.
    pub only_used: Option<&'static str>,
}

impl Recipe {
    pub fn new(shape: Shape, dtype: Dtype, rigour: Rigour) -> Self {
        Self { shape, dtype, values: Values::Normal, rigour, only_used: None }
    }

    pub fn trial(&self, seed: u64, passes: Passes) -> Result<Trial> {
        let mut case = generate(self.shape, self.dtype, self.values, seed)?;
        for (output, gradient) in OUTPUT_NAMES.into_iter().zip(INCOMING_NAMES) {
            case.incoming.retain(|name| name != gradient || self.only_used.is_none_or(|used| used == output));
        }
        Trial::new(LltmOp::shared(), case, self.rigour, passes)
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", self.shape, self.dtype)?;
        match (self.values, self.only_used) {
            (Values::Candidate(value), _) => write!(out, ", z = {value:?}"),
            (Values::Normal, None) => Ok(()),
            (Values::Normal, Some(output)) => write!(out, ", only {output} used"),
            (values, _) => write!(out, ", {} values", format!("{values:?}").to_lowercase()),
        }
    }
}

/// What a file with kernels of its own for sequences needs beside [`suite`].
pub fn sequence_suite(dtypes: &[Dtype]) -> Vec<Recipe> {
    let mut recipes = Vec::new();
    for &dtype in dtypes {
        let base = Recipe::new(Shape::new(3, 8, 8).over(Some(2)), dtype, Rigour::Once);
        recipes.extend([Values::Tiny, Values::Huge, Values::Saturating].map(|values| Recipe { values, ..base }));
        recipes.extend(OUTPUT_NAMES.map(|output| Recipe { only_used: Some(output), ..base }));
        recipes.extend([0.0, -1e-6, 89.0].map(|candidate| Recipe { values: Values::Candidate(candidate), ..base }));
        recipes.extend(SEQUENCE_SHAPES.map(|shape| Recipe::new(shape, dtype, Rigour::Once)));
    }
    recipes.push(Recipe::new(Shape::new(1, 8, 136).over(Some(2)), dtypes[0], Rigour::Full));
    recipes
}

/// Cheapest first, so that most faults are found in a moment.
pub fn suite(dtypes: &[Dtype]) -> Vec<Recipe> {
    let mut recipes = Vec::new();
    for &dtype in dtypes {
        let rigour = |shape| if shape == PACKED_SHAPE { Rigour::Exhaustive } else { Rigour::Full };
        recipes.extend(SMALL_SHAPES.map(|shape| Recipe::new(shape, dtype, rigour(shape))));
        for base in [SMALL_SHAPES[1], PACKED_SHAPE].map(|shape| Recipe::new(shape, dtype, Rigour::Full)) {
            recipes.extend([Values::Tiny, Values::Huge, Values::Saturating].map(|values| Recipe { values, ..base }));
            recipes.extend(OUTPUT_NAMES.map(|output| Recipe { only_used: Some(output), ..base }));
        }
        let base = Recipe::new(Shape::new(2, 1, 2), dtype, Rigour::Full);
        for candidate in CANDIDATES {
            // Negated for a second call, an infinity would make NaNs that no two implementations agree on.
            let rigour = if candidate.is_finite() { Rigour::Full } else { Rigour::Once };
            recipes.push(Recipe { values: Values::Candidate(candidate), rigour, ..base });
        }
    }
    for &dtype in dtypes {
        let rigour = |shape| if shape == WIDE_SHAPE { Rigour::Full } else { Rigour::Timing };
        recipes.extend(MEDIUM_SHAPES.map(|shape| Recipe::new(shape, dtype, rigour(shape))));
    }
    recipes.extend(LARGE_SHAPES.map(|shape| Recipe::new(shape, dtypes[0], Rigour::Once)));
    recipes
}
