//! Numbers and users' text, made fit to show.

/// Control characters spelled out, so that a name cannot break a line or drive the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { shown.extend(letter.escape_default()) } else { shown.push(letter) }
    }
    shown
}

/// The first few, and how many more there are.
pub fn abridged(items: &[String], most: usize) -> String {
    match items.split_at_checked(most) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// Three significant digits, or all those before the point.
pub fn significant(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if (1e-3..1e6).contains(&size) => format!("{value:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// A time in the unit that suits it, and the unit.
pub fn scaled(seconds: f64) -> (f64, &'static str) {
    let units = [(1.0, "s"), (1e3, "ms"), (1e6, "us")];
    // Rounding must not leave a millisecond as 1000 us.
    let (factor, unit) = units.into_iter().find(|(factor, _)| seconds * factor >= 0.9995).unwrap_or((1e9, "ns"));
    (seconds * factor, unit)
}

pub fn duration(seconds: f64) -> String {
    let (value, unit) = scaled(seconds);
    format!("{} {unit}", significant(value))
}

pub fn percent(fraction: f64) -> String {
    if fraction.is_finite() { format!("{:.1}%", fraction * 100.0) } else { String::new() }
}

pub fn interval([low, high]: [f64; 2]) -> String {
    if high.is_finite() { format!("{} to {}", significant(low), significant(high)) } else { "too few runs".into() }
}
