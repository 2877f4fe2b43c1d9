//! Tables for a terminal or for Markdown.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, presets};

use super::text::printable;

const GAP: usize = 2;
/// In a narrow terminal, text that is longer than this may wrap.
const LONGEST_UNWRAPPED: usize = 24;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Style {
    #[default]
    Terminal,
    Markdown,
}

#[derive(Debug, Clone, Default)]
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// So many leading columns say what a row is about.
    keys: usize,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), rows: Vec::new(), keys: 1 }
    }

    pub fn keyed_by(self, keys: usize) -> Self {
        Self { keys, ..self }
    }

    /// Adds a row, filled up with empty cells.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        let cells = cells.into_iter().map(Into::into).chain(std::iter::repeat(String::new()));
        self.rows.push(cells.take(self.header.len()).collect());
    }

    pub fn without_empty_columns(self) -> Self {
        self.with_columns(|column| self.rows.iter().any(|row| !row[column].is_empty()))
    }

    fn with_columns(&self, is_kept: impl Fn(usize) -> bool) -> Self {
        let kept: Vec<usize> = (0..self.header.len()).filter(|&column| is_kept(column)).collect();
        let pick = |cells: &Vec<String>| kept.iter().map(|&column| cells[column].clone()).collect();
        let keys = kept.iter().filter(|&&column| column < self.keys).count();
        Self { header: pick(&self.header), rows: self.rows.iter().map(pick).collect(), keys }
    }

    /// Such columns are aligned to the right.
    pub fn is_numeric(&self, column: usize) -> bool {
        self.rows.iter().all(|row| row[column].chars().next().is_none_or(|first| first.is_ascii_digit()))
    }

    pub fn render(&self, style: Style) -> String {
        self.layout(style).trim_fmt()
    }

    /// For a terminal of this width. If the table is wider, keys that all rows share go above it, and the columns that
    /// still do not fit go below it, beside the keys again. Only long text wraps.
    pub fn render_within(&self, width: usize) -> String {
        if self.widths().iter().sum::<usize>() <= width + GAP {
            return self.render(Style::Terminal);
        }
        let is_shared = |column: usize| {
            column < self.keys && self.rows.len() > 1 && self.rows.iter().all(|row| row[column] == self.rows[0][column])
        };
        let shared = (0..self.keys).filter(|&column| is_shared(column));
        let above =
            shared.map(|column| printable(&format!("{}: {}", self.header[column], self.rows[0][column])) + "\n");
        above.collect::<String>() + &self.with_columns(|column| !is_shared(column)).panels(width).join("\n\n")
    }

    fn panels(&self, width: usize) -> Vec<String> {
        let least: Vec<usize> = self.widths().into_iter().map(|own| own.min(LONGEST_UNWRAPPED + GAP)).collect();
        let room = (width + GAP).saturating_sub(least[..self.keys].iter().sum());
        let mut panels = Vec::new();
        let mut first = self.keys;
        while first < least.len() {
            let fits = |end: &usize| least[first..*end].iter().sum::<usize>() <= room;
            let end = (first + 2..=least.len()).rfind(fits).unwrap_or(first + 1);
            panels
                .push(self.with_columns(|column| column < self.keys || (first..end).contains(&column)).wrapped(width));
            first = end;
        }
        panels
    }

    fn wrapped(&self, width: usize) -> String {
        let mut table = self.layout(Style::Terminal);
        let widths = self.widths();
        table
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width((width + GAP).try_into().unwrap_or(u16::MAX));
        for (index, column) in table.column_iter_mut().enumerate() {
            if widths[index] <= LONGEST_UNWRAPPED + GAP {
                column.set_constraint(ColumnConstraint::ContentWidth);
            } else if self.rows.iter().all(|row| !row[index].contains(' ')) {
                // Settings are joined by commas.
                column.set_delimiter(',');
            }
        }
        table.trim_fmt()
    }

    /// Each with the gap after it.
    fn widths(&self) -> Vec<usize> {
        self.layout(Style::Terminal).column_max_content_widths().into_iter().map(|own| usize::from(own) + GAP).collect()
    }

    fn layout(&self, style: Style) -> comfy_table::Table {
        let (preset, escape): (_, fn(&str) -> String) = match style {
            Style::Terminal => (presets::NOTHING, printable),
            Style::Markdown => (presets::ASCII_MARKDOWN, markdown),
        };
        let mut table = comfy_table::Table::new();
        table.load_style(preset).set_header(self.header.iter().map(|cell| escape(cell)));
        table.add_rows(self.rows.iter().map(|row| row.iter().map(|cell| escape(cell))));
        for (index, column) in table.column_iter_mut().enumerate() {
            if self.is_numeric(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
            if style == Style::Terminal {
                column.set_padding((0, GAP as u16));
            }
        }
        table
    }
}

/// Text that Markdown shows as it is.
pub fn markdown(text: &str) -> String {
    let mut escaped = String::new();
    for letter in printable(text).chars() {
        if "\\`*_[]<>|&~$".contains(letter) {
            escaped.push('\\');
        }
        escaped.push(letter);
    }
    escaped
}
