//! The device functions that the driver supplies: `printf`, a failed `assert`, and the heap's.

use std::ffi::CString;

use super::{
    context::{Context, Step},
    device_heap,
};
use crate::FaultKind;

/// A card drops output past its buffer too.
pub const MOST_PRINTED_BYTES: usize = 8 << 20;
const MOST_CONVERSION_BYTES: usize = 4096;

/// Takes the call's arguments, and gives its result.
pub type BuiltIn = fn(&mut Context, usize, &[u64]) -> Step<u64>;

/// The function of this name, and how many arguments it takes.
pub fn built_in(name: &str) -> Option<(BuiltIn, usize)> {
    match name {
        "vprintf" => Some((print, 2)),
        "__assertfail" => Some((fail_assertion, 5)),
        "malloc" => Some((device_heap::allocate, 1)),
        "free" => Some((device_heap::free, 1)),
        _ => None,
    }
}

fn text(context: &mut Context, lane: usize, address: u64) -> Step<Vec<u8>> {
    let mut bytes = Vec::new();
    if address == 0 {
        return Ok(b"(null)".into());
    }
    loop {
        match context.peek(lane, address + bytes.len() as u64, 1)? as u8 {
            0 => return Ok(bytes),
            byte => bytes.push(byte),
        }
    }
}

fn fail_assertion(context: &mut Context, lane: usize, arguments: &[u64]) -> Step<u64> {
    let &[condition, file, line, ..] = arguments else { unreachable!("the decoder counts the arguments") };
    let [condition, file] = [text(context, lane, condition)?, text(context, lane, file)?];
    let [condition, file] = [&condition, &file].map(|bytes| String::from_utf8_lossy(bytes));
    Err(context.fault(
        lane,
        FaultKind::Assertion,
        &format!("crash: the assertion `{condition}` failed ({file}:{line})"),
    ))
}

/// Returns how many values it read, as a card's does.
fn print(context: &mut Context, lane: usize, arguments: &[u64]) -> Step<u64> {
    let &[format, mut next_value] = arguments else { unreachable!("the decoder counts the arguments") };
    let format = text(context, lane, format)?;
    let mut printed = Vec::new();
    let mut count = 0;
    let mut value = |context: &mut Context, bytes: u32| {
        let address = next_value.checked_next_multiple_of(bytes.into()).unwrap_or(0);
        (next_value, count) = (address.wrapping_add(bytes.into()), count + 1);
        context.peek(lane, address, bytes)
    };
    let mut rest = format.iter().copied();
    while let Some(byte) = rest.next() {
        if byte != b'%' {
            printed.push(byte);
            continue;
        }
        let mut specification = String::from("%");
        let mut length = String::new();
        let conversion = loop {
            match rest.next().map(char::from) {
                Some('*') => specification += &(value(context, 4)? as i32).to_string(),
                Some(letter @ ('h' | 'l' | 'z' | 'j' | 't')) => length.push(letter),
                Some(flag @ ('0'..='9' | '.' | '-' | '+' | ' ' | '#')) => specification.push(flag),
                other => break other.unwrap_or('%'),
            }
        };
        let is_long = length.contains(['l', 'z', 'j', 't']);
        let with = |ending: &str| CString::new(format!("{specification}{ending}{conversion}")).unwrap_or_default();
        let mut buffer = vec![0u8; MOST_CONVERSION_BYTES];
        macro_rules! convert {
            ($length:expr, $value:expr) => {{
                let format = with($length);
                let value = $value;
                // SAFETY: the format is one conversion of this value's type, and the buffer is as long as is said.
                unsafe { libc::snprintf(buffer.as_mut_ptr().cast(), buffer.len(), format.as_ptr(), value) }
            }};
        }
        let written = match conversion {
            'd' | 'i' | 'o' | 'u' | 'x' | 'X' if is_long => convert!("ll", value(context, 8)?),
            'd' | 'i' | 'o' | 'u' | 'x' | 'X' => convert!(&length[..length.len().min(2)], value(context, 4)? as u32),
            'c' => convert!("", value(context, 4)? as u32),
            'p' => convert!("", value(context, 8)? as *const u8),
            'e' | 'E' | 'f' | 'F' | 'g' | 'G' | 'a' | 'A' => convert!("", f64::from_bits(value(context, 8)?)),
            's' => {
                let address = value(context, 8)?;
                let string = CString::new(text(context, lane, address)?).unwrap_or_default();
                convert!("", string.as_ptr())
            }
            other => other.encode_utf8(&mut buffer).len() as i32,
        };
        printed.extend(&buffer[..(written.max(0) as usize).min(MOST_CONVERSION_BYTES - 1)]);
    }
    if context.grid.printed.len() < MOST_PRINTED_BYTES {
        context.grid.printed.extend(printed);
    }
    Ok(count)
}
