//! Gradients against finite differences.

use super::{BuiltIn, Choice, UserCode, user::Request};
use crate::{
    Error, Result,
    cell::{
        Dtype, Shape,
        op::{LltmOp, Values, generate},
    },
    check::{check_jacobian, check_projections, jacobian_is_affordable},
    op::{Case, Implementation, Op},
};

pub struct GradientCheck {
    pub choice: Choice,
    pub code: UserCode,
    /// It is checked unless the user has a module.
    pub built_in: BuiltIn,
    pub shape: Option<Shape>,
    /// Compare random projections of the Jacobian, even if all of it is affordable.
    pub fast: bool,
}

impl GradientCheck {
    pub const USUAL_SHAPE: Shape = Shape::new(3, 17, 5);

    pub fn run(&self) -> Result<()> {
        let shape = self.shape.unwrap_or(Self::USUAL_SHAPE);
        if shape.batch == 0 {
            return Err(Error::Invalid("--batch-size 0 would prove nothing; it must be at least 1".into()));
        }
        let on_gpu = self.built_in == BuiltIn::Cuda;
        let request = Request { on_gpu, is_shape_given: self.shape.is_some(), dtype: Some(Dtype::F64) };
        let Some(user) = self.code.start_alone(&self.choice, request)? else {
            let case = generate(shape, Dtype::F64, Values::Normal, self.choice.machine.seed)?;
            return self.check(&self.choice.one(self.built_in)?, &LltmOp, &case);
        };
        let case = user.case(shape, Dtype::F64)?;
        user.module.look_for_backward(&case)?;
        self.check(&user.module, &*user.op(), &case)
            .inspect_err(|error| self.code.hint_at_gpu(user.module.target(), error))
    }

    fn check(&self, implementation: &dyn Implementation, op: &dyn Op, case: &Case) -> Result<()> {
        if !implementation.has_backward() {
            return Err(Error::Failed("there is no backward to check".into()));
        }
        if !self.fast && jacobian_is_affordable(case) {
            return check_jacobian(implementation, op.signature(), case);
        }
        if !self.fast {
            let shape = &case.dimensions;
            self.choice
                .observer
                .note(&format!("the Jacobian at {shape} is large, so random projections of it are compared"));
        }
        check_projections(implementation, op.signature(), case, self.choice.machine.seed)
    }
}
