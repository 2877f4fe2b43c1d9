//! Cuts PTX into tokens.

use super::malformed;
use lltm_protocol::Fault;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    Word(&'a str),
    /// A directive or a modifier, without its dot.
    Dot(&'a str),
    Integer(u64),
    Single(u32),
    Double(f64),
    /// Between quotes, with its escapes as written.
    Text(&'a str),
    Mark(char),
    End,
}

pub struct Lexer<'a> {
    rest: &'a str,
    /// The token that [`take`](Self::take) gives next, and its line.
    pub next: Token<'a>,
    pub line: u32,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Result<Self, Fault> {
        let mut lexer = Self { rest: text.trim_end_matches('\0'), next: Token::End, line: 1 };
        lexer.take()?;
        Ok(lexer)
    }

    pub fn take(&mut self) -> Result<Token<'a>, Fault> {
        let following = self.scan()?;
        Ok(std::mem::replace(&mut self.next, following))
    }

    /// Takes the next token if it is this one.
    pub fn accept(&mut self, token: Token) -> Result<bool, Fault> {
        if self.next == token { self.take().map(|_| true) } else { Ok(false) }
    }

    pub fn expect(&mut self, mark: char) -> Result<(), Fault> {
        if self.accept(Token::Mark(mark))? { Ok(()) } else { Err(self.unexpected(&format!("`{mark}`"))) }
    }

    pub fn word(&mut self) -> Result<&'a str, Fault> {
        let Token::Word(word) = self.next else { return Err(self.unexpected("a name")) };
        self.take().map(|_| word)
    }

    pub fn integer<T: TryFrom<u64>>(&mut self) -> Result<T, Fault> {
        let value = if let Token::Integer(value) = self.next { T::try_from(value).ok() } else { None };
        let value = value.ok_or_else(|| self.unexpected("a whole number in range"))?;
        self.take().map(|_| value)
    }

    /// Takes every token up to this mark, and the mark.
    pub fn skip_past(&mut self, mark: char) -> Result<(), Fault> {
        while ![Token::Mark(mark), Token::End].contains(&self.next) {
            self.take()?;
        }
        self.expect(mark)
    }

    pub fn unexpected(&self, expected: &str) -> Fault {
        let found = match self.next {
            Token::Word(text) | Token::Text(text) => format!("`{text}`"),
            Token::Dot(name) => format!("`.{name}`"),
            Token::Mark(mark) => format!("`{}`", mark.escape_default()),
            Token::End => "the end".into(),
            Token::Integer(_) | Token::Single(_) | Token::Double(_) => "a number".into(),
        };
        malformed(self.line, format!("expected {expected}, not {found}"))
    }

    fn cut(&mut self, length: usize) -> &'a str {
        let (head, rest) = self.rest.split_at(length);
        self.rest = rest;
        head
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = if self.rest.starts_with("//") {
                self.rest.find('\n').unwrap_or(self.rest.len())
            } else if self.rest.starts_with("/*") {
                self.rest[2..].find("*/").map_or(self.rest.len(), |end| end + 4)
            } else {
                self.rest.len() - self.rest.trim_ascii_start().len()
            };
            if length == 0 {
                return;
            }
            self.line += self.cut(length).bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }

    fn scan(&mut self) -> Result<Token<'a>, Fault> {
        self.skip_blanks();
        let Some(first) = self.rest.chars().next() else { return Ok(Token::End) };
        Ok(match first {
            '.' => Token::Dot(&self.cut(self.name_end())[1..]),
            '0'..='9' => self.number()?,
            'a'..='z' | 'A'..='Z' | '_' | '$' | '%' => Token::Word(self.cut(self.name_end())),
            '"' => {
                let mut is_escaped = false;
                let end = self.rest[1..].find(|letter| {
                    let closes = letter == '"' && !is_escaped;
                    is_escaped = letter == '\\' && !is_escaped;
                    closes
                });
                let end = end.ok_or_else(|| malformed(self.line, "a string does not end"))?;
                Token::Text(&self.cut(end + 2)[1..=end])
            }
            _ => {
                self.cut(first.len_utf8());
                Token::Mark(first)
            }
        })
    }

    /// The end of the name whose first character has been judged.
    fn name_end(&self) -> usize {
        let bytes = self.rest.as_bytes();
        let mut end = 1;
        loop {
            match bytes[end..] {
                [b':', b':', ..] => end += 2,
                [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$', ..] => end += 1,
                _ => return end,
            }
        }
    }

    fn number(&mut self) -> Result<Token<'a>, Fault> {
        let bytes = self.rest.as_bytes();
        let is_decimal = !matches!(bytes.get(1), Some(b'x' | b'X' | b'f' | b'F' | b'd' | b'D' | b'b' | b'B'));
        let belongs = |&index: &usize| match bytes[index] {
            b'+' | b'-' => is_decimal && matches!(bytes[index - 1], b'e' | b'E'),
            byte => byte.is_ascii_alphanumeric() || byte == b'.',
        };
        let text = self.cut((1..bytes.len()).find(|index| !belongs(index)).unwrap_or(bytes.len()));
        let digits = |start: usize, radix| u64::from_str_radix(text[start..].trim_end_matches('U'), radix).ok();
        let token = match text.as_bytes() {
            [b'0', b'x' | b'X', ..] => digits(2, 16).map(Token::Integer),
            [b'0', b'b' | b'B', ..] => digits(2, 2).map(Token::Integer),
            [b'0', b'f' | b'F', ..] => digits(2, 16).and_then(|bits| bits.try_into().ok()).map(Token::Single),
            [b'0', b'd' | b'D', ..] => digits(2, 16).map(f64::from_bits).map(Token::Double),
            _ if text.contains(['.', 'e', 'E']) => text.parse().ok().map(Token::Double),
            [b'0', ..] => digits(0, 8).map(Token::Integer),
            _ => digits(0, 10).map(Token::Integer),
        };
        token.ok_or_else(|| malformed(self.line, format!("`{text}` is not a number")))
    }
}
