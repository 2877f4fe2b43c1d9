//! Integer expressions with C's operators and precedence, for a kernel file's declarations and a search's conditions.

use std::iter::Peekable;

/// Bounds the depth of recursion.
const MOST_TOKENS: usize = 500;

type Operation = fn(i64, i64) -> Option<i64>;

/// Loosest first.
const OPERATORS: [&[(&str, Operation)]; 8] = [
    &[("||", |a, b| Some((a != 0 || b != 0).into()))],
    &[("&&", |a, b| Some((a != 0 && b != 0).into()))],
    &[("&", |a, b| Some(a & b))],
    &[("==", |a, b| Some((a == b).into())), ("!=", |a, b| Some((a != b).into()))],
    &[
        ("<", |a, b| Some((a < b).into())),
        ("<=", |a, b| Some((a <= b).into())),
        (">", |a, b| Some((a > b).into())),
        (">=", |a, b| Some((a >= b).into())),
    ],
    &[
        ("<<", |a, b| a.checked_mul(2_i64.checked_pow(b.try_into().ok()?)?)),
        (">>", |a, b| a.checked_shr(b.try_into().ok()?)),
    ],
    &[("+", i64::checked_add), ("-", i64::checked_sub)],
    &[("*", i64::checked_mul), ("/", i64::checked_div), ("%", i64::checked_rem)],
];

const FUNCTIONS: [(&str, Operation); 3] = [
    ("ceil_div", |a, b| a.checked_add(b)?.checked_sub(1)?.checked_div(b)),
    ("min", |a, b| Some(a.min(b))),
    ("max", |a, b| Some(a.max(b))),
];

#[derive(Debug, Clone)]
pub enum Expression {
    Number(i64),
    /// An index into the values that it is evaluated with.
    Variable(usize),
    Binary(Operation, Box<[Expression; 2]>),
    Conditional(Box<[Expression; 3]>),
}

impl Expression {
    pub fn parse(text: &str, variables: &[&str]) -> Result<Self, String> {
        let tokens: Vec<&str> = tokens(text).map(|token| token.1).collect();
        if tokens.len() > MOST_TOKENS {
            return Err(format!("an expression may have at most {MOST_TOKENS} tokens"));
        }
        let mut parser = Parser { tokens: tokens.into_iter().peekable(), variables };
        let expression = parser.conditional()?;
        parser.tokens.next().map_or(Ok(expression), |extra| Err(format!("unexpected `{extra}`")))
    }

    /// None on overflow or division by zero, or if it uses a value that is None.
    pub fn evaluate(&self, values: &[impl Copy + Into<Option<i64>>]) -> Option<i64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Variable(index) => values.get(*index).copied()?.into(),
            Self::Binary(operation, sides) => operation(sides[0].evaluate(values)?, sides[1].evaluate(values)?),
            Self::Conditional(parts) => parts[if parts[0].evaluate(values)? != 0 { 1 } else { 2 }].evaluate(values),
        }
    }
}

/// Words and operators, each with its offset.
pub fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let offset = text.len() - rest.len();
        let first = rest.chars().next()?;
        let length = if is_word(first) {
            rest.find(|letter| !is_word(letter)).unwrap_or(rest.len())
        } else if ["||", "&&", "==", "!=", "<=", ">=", "<<", ">>"].iter().any(|pair| rest.starts_with(pair)) {
            2
        } else {
            first.len_utf8()
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some((offset, token))
    })
}

struct Parser<'a> {
    tokens: Peekable<std::vec::IntoIter<&'a str>>,
    variables: &'a [&'a str],
}

impl Parser<'_> {
    fn expect(&mut self, token: &str) -> Result<(), String> {
        self.tokens.next_if_eq(&token).map(drop).ok_or_else(|| format!("expected `{token}`"))
    }

    fn until(&mut self, token: &str) -> Result<Expression, String> {
        let inner = self.conditional()?;
        self.expect(token).map(|()| inner)
    }

    fn conditional(&mut self) -> Result<Expression, String> {
        let condition = self.binary(0)?;
        if self.tokens.next_if_eq(&"?").is_none() {
            return Ok(condition);
        }
        Ok(Expression::Conditional(Box::new([condition, self.until(":")?, self.conditional()?])))
    }

    fn binary(&mut self, level: usize) -> Result<Expression, String> {
        let Some(operators) = OPERATORS.get(level) else { return self.operand() };
        let mut left = self.binary(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.tokens.next_if_eq(&operator.0).is_some()) {
            let right = self.binary(level + 1)?;
            // The left side decides whether the right is evaluated at all.
            let given = |left| Expression::Binary(operator.1, Box::new([Expression::Number(left), right.clone()]));
            left = match operator.0 {
                "||" => Expression::Conditional(Box::new([left, Expression::Number(1), given(0)])),
                "&&" => Expression::Conditional(Box::new([left, given(1), Expression::Number(0)])),
                _ => Expression::Binary(operator.1, Box::new([left, right])),
            };
        }
        Ok(left)
    }

    fn operand(&mut self) -> Result<Expression, String> {
        let token = self.tokens.next().ok_or("expected a value")?;
        let from_zero = |operation, operand| Expression::Binary(operation, Box::new([Expression::Number(0), operand]));
        if let Some(function) = FUNCTIONS.iter().find(|function| function.0 == token) {
            self.expect("(")?;
            return Ok(Expression::Binary(function.1, Box::new([self.until(",")?, self.until(")")?])));
        }
        match token {
            "(" => self.until(")"),
            "-" => Ok(from_zero(i64::checked_sub, self.operand()?)),
            "!" => Ok(from_zero(|a, b| Some((a == b).into()), self.operand()?)),
            _ => (token.parse().ok().map(Expression::Number))
                .or_else(|| self.variables.iter().position(|name| *name == token).map(Expression::Variable))
                .ok_or_else(|| {
                    let names: Vec<&str> = self.variables.iter().copied().filter(|name| !name.is_empty()).collect();
                    format!("`{token}` is neither a number nor one of: {}", names.join(", "))
                }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Expression;

    #[test]
    fn follows_c() {
        let value = |text| Expression::parse(text, &["n"]).map(|expression| expression.evaluate(&[7]));
        assert_eq!(value("1 + 2 * n - 8 / 2 / 2"), Ok(Some(13)));
        assert_eq!(value("n > 5 && !(n % 2 == 0) ? ceil_div(n, 2) << 1 : -1"), Ok(Some(8)));
        assert_eq!(value("n / 0"), Ok(None));
        assert_eq!(["n || 1 / 0", "0 && 1 / 0", "0 || n", "n && 5"].map(value), [1, 0, 1, 1].map(|it| Ok(Some(it))));
        assert_eq!(value("n && 1 / 0"), Ok(None));
        assert_eq!(value("1 << 63"), Ok(None));
        assert!(value("m").unwrap_err().contains("`m`"));
        assert!(value("(n").is_err() && value("n n").is_err() && value(&"(".repeat(9999)).is_err());
    }
}
