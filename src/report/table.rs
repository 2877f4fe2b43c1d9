//! Tables for a terminal or for Markdown.

use comfy_table::{CellAlignment, presets};

use super::text::printable;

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
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Adds a row, filled up with empty cells.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        let cells = cells.into_iter().map(Into::into).chain(std::iter::repeat(String::new()));
        self.rows.push(cells.take(self.header.len()).collect());
    }

    pub fn without_empty_columns(mut self) -> Self {
        for column in (0..self.header.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.header.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    /// Such columns are aligned to the right.
    pub fn is_numeric(&self, column: usize) -> bool {
        self.rows.iter().all(|row| row[column].chars().next().is_none_or(|first| first.is_ascii_digit()))
    }

    pub fn render(&self, style: Style) -> String {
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
                column.set_padding((0, 2));
            }
        }
        table.trim_fmt()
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
