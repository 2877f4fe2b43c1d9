//! Relative links and their anchors.

use std::path::PathBuf;

use super::{Page, manual};

/// As GitHub makes it.
fn anchor_of(heading: &str) -> String {
    let kept = heading.chars().filter(|letter| letter.is_alphanumeric() || " -_".contains(*letter));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

/// The file that the link leads to, if that exists and has the anchor.
fn resolve(page: &Page, link: &str) -> Option<PathBuf> {
    let (file, anchor) = link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
    let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
    let target = target.canonicalize().ok()?;
    let has_anchor = |anchor| Page::read(&target).headings.iter().any(|heading| anchor_of(heading) == anchor);
    anchor.is_none_or(has_anchor).then_some(target)
}

#[test]
fn every_link_resolves() {
    let mut broken = Vec::new();
    for page in manual().into_iter().chain([Page::read("CHANGELOG.md")]) {
        let relative = page.links.iter().filter(|link| !link.contains("://"));
        let unresolved = relative.filter(|link| resolve(&page, link).is_none());
        broken.extend(unresolved.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = Page::read("README.md");
    let linked: Vec<PathBuf> = readme.links.iter().filter_map(|link| resolve(&readme, link)).collect();
    for page in manual().iter().filter(|page| page.path != readme.path) {
        assert!(linked.contains(&page.path.canonicalize().unwrap()), "{}", page.path.display());
    }
}

#[test]
fn a_missing_file_or_heading_does_not_resolve() {
    let readme = Page::read("README.md");
    assert!(resolve(&readme, "docs/architecture.md#architecture").is_some());
    for link in ["docs/architectures.md", "docs/architecture.md#architectures", "#architecture"] {
        assert_eq!(resolve(&readme, link), None, "{link}");
    }
}
