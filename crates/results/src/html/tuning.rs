//! The page's section on tuning logs.

use super::{
    Axis, Block, Section,
    plot::{self, Mark, Series},
};
use crate::{Result, table::Table};

/// More dots than this only make the page heavy.
const MOST_DOTS: usize = 2000;

/// One pass at one shape on one device.
pub struct Search {
    pub title: String,
    pub notes: String,
    /// The values are speed-ups over the default, and not seconds.
    pub has_speed_ups: bool,
    /// For each candidate in the order of trial; absent if it was not timed.
    pub values: Vec<Option<f64>>,
    pub tables: Vec<Table>,
}

pub fn section(searches: Vec<Search>) -> Result<Section> {
    let about = if searches.is_empty() {
        "These logs hold no results."
    } else {
        "Each candidate passed the checker, and was then timed briefly in turns with the default."
    };
    let mut blocks = vec![Block::Text(about.into())];
    for search in searches {
        let figure = progress(&search)?;
        blocks.extend([Block::Heading(search.title), Block::Text(search.notes)].into_iter().chain(figure));
        blocks.extend(search.tables.into_iter().map(Block::Table));
    }
    Ok(Section { title: "Tuning".into(), blocks })
}

fn progress(search: &Search) -> Result<Option<Block>> {
    let numbered = search.values.iter().enumerate().filter_map(|(place, value)| Some((place as f64 + 1.0, (*value)?)));
    let points: Vec<(f64, f64)> = numbered.filter(|point| point.1 > 0.0).collect();
    let Some(&(first, mut best)) = points.first() else { return Ok(None) };
    let last = search.values.len() as f64;
    let mut staircase = vec![(first, best)];
    for &(place, value) in &points {
        if (value > best) == search.has_speed_ups {
            staircase.extend([(place, best), (place, value)]);
            best = value;
        }
    }
    staircase.push((last, best));

    let values = points.iter().map(|point| point.1);
    let y = match search.has_speed_ups {
        true => Axis::logarithmic("speed-up over the default", values.chain([1.0])),
        false => Axis::seconds("median time", values),
    };
    let names: Vec<String> = (0..=search.values.len()).map(|place| place.to_string()).collect();
    let dots = points.iter().copied().step_by(points.len().div_ceil(MOST_DOTS)).collect();
    let mut series = vec![
        Series { label: "candidate".into(), colour: 0, mark: Mark::Dots, points: dots },
        Series { label: "best so far".into(), colour: 1, mark: Mark::Line, points: staircase },
    ];
    if search.has_speed_ups {
        series.push(Series {
            label: "default".into(),
            colour: 0,
            mark: Mark::Roof,
            points: vec![(0.0, 1.0), (last, 1.0)],
        });
    }
    let svg = plot::series(&series, Axis::names("candidates tried", &names, 12), y, &[])?;
    Ok(Some(Block::Figure { svg, caption: "Candidates in the order of trial. A gap is one that failed.".into() }))
}
