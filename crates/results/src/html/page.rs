//! Sections as HTML. All text is escaped here, or by the plotting library.

use super::plot::Svg;
use crate::{table::Table, text::printable};

pub struct Section {
    pub title: String,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Heading(String),
    Text(String),
    Code(String),
    Table(Table),
    Figure { svg: Svg, caption: String },
}

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lltm-bench report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 980px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
h3 { font-size: 1em; margin-bottom: .3em }
nav a { margin-right: 1.2em }
figure { margin: 0 0 1.5em }
figcaption { color: #555; font-size: .9em }
svg { max-width: 100%; height: auto }
pre, .table { overflow-x: auto }
table { border-collapse: collapse; font-size: .85em }
th, td { padding: .15em .6em; border-bottom: 1px solid #eee; text-align: left }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
</style>
</head>
<body>
<h1>lltm-bench report</h1>
"#;

pub fn page(sections: &[Section]) -> String {
    let mut links = String::new();
    let mut body = String::new();
    for (index, section) in sections.iter().enumerate() {
        let title = escape(&section.title);
        links += &format!("<a href=\"#section-{index}\">{title}</a> ");
        body += &format!("<h2 id=\"section-{index}\">{title}</h2>\n");
        body.extend(section.blocks.iter().map(block));
    }
    format!("{HEAD}<nav>{links}</nav>\n{body}</body>\n</html>\n")
}

fn block(block: &Block) -> String {
    match block {
        Block::Heading(text) => format!("<h3>{}</h3>\n", escape(text)),
        Block::Text(text) => format!("<p>{}</p>\n", escape(text.trim())),
        Block::Code(text) => format!("<pre>{}</pre>\n", escape(text)),
        Block::Table(content) => table(content),
        Block::Figure { svg, caption } => {
            format!("<figure>{}<figcaption>{}</figcaption></figure>\n", svg.as_str(), escape(caption))
        }
    }
}

fn table(table: &Table) -> String {
    let classes: Vec<_> =
        (0..table.header.len()).map(|column| if table.is_numeric(column) { " class=\"number\"" } else { "" }).collect();
    let row = |tag: &str, cells: &[String]| {
        let cells = cells.iter().zip(&classes).map(|(cell, class)| format!("<{tag}{class}>{}</{tag}>", escape(cell)));
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let rows: String = table.rows.iter().map(|cells| row("td", cells)).collect();
    format!("<div class=\"table\"><table>\n{}{rows}</table></div>\n", row("th", &table.header))
}

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
