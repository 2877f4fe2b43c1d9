//! Holds the README and docs/ to the program: their transcripts, flags and links.

mod flags;
mod links;
mod transcripts;

use std::{
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
struct Page {
    path: PathBuf,
    headings: Vec<String>,
    /// The targets of links and images.
    links: Vec<String>,
    /// Code within the text.
    spans: Vec<String>,
    blocks: Vec<Block>,
}

struct Block {
    /// What follows the opening fence.
    info: String,
    text: String,
}

impl Page {
    fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self { path: path.into(), ..Self::parse(&fs::read_to_string(path).unwrap()) }
    }

    fn parse(markdown: &str) -> Self {
        let mut page = Self::default();
        // The text since the last heading or block of code began.
        let mut text = String::new();
        let mut info = String::new();
        for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    info = if let CodeBlockKind::Fenced(info) = kind { info.into_string() } else { String::new() };
                }
                Event::Text(more) => text += &more,
                Event::Code(span) => {
                    text += &span;
                    page.spans.push(span.into_string());
                }
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::End(TagEnd::CodeBlock) => page.blocks.push(Block { info: info.clone(), text: text.clone() }),
                _ => {}
            }
        }
        page
    }
}

impl Block {
    /// A line that ends in a backslash is joined to the next.
    fn lines(&self) -> Vec<String> {
        self.text.replace("\\\n", "").lines().map(String::from).collect()
    }
}

/// The README, and every page under docs/.
fn manual() -> Vec<Page> {
    let mut pages = Vec::new();
    let mut paths = vec![PathBuf::from("docs"), PathBuf::from("README.md")];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(Page::read(path));
        }
    }
    pages
}
