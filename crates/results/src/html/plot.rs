//! The two kinds of plot, drawn by plotters as SVG: one row an item, and series on two axes.

use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::axis::{Axis, shorten};
use crate::{Error, Result};

const WIDTH: u32 = 960;
const FONT: (&str, u32) = ("sans-serif", 15);
const LETTER_WIDTH: u32 = 7;
const ROW_HEIGHT: u32 = 22;
const GUIDE: RGBColor = RGBColor(90, 90, 90);
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>;
type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// Markup that only this file makes, with all its text escaped.
pub struct Svg(String);

impl Svg {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub struct Row {
    pub label: String,
    pub colour: usize,
    pub value: f64,
    /// Written at the row's right end.
    pub figure: String,
    pub whiskers: Option<[f64; 2]>,
    pub quartiles: Option<[f64; 2]>,
    pub extremes: Option<[f64; 2]>,
}

impl Row {
    pub fn new(label: String, colour: usize, value: f64, figure: String) -> Self {
        Self { label, colour, value, figure, whiskers: None, quartiles: None, extremes: None }
    }

    /// Everything that the axis must cover.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        [self.whiskers, self.quartiles, self.extremes].into_iter().flatten().flatten().chain([self.value])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Dots,
    Rings,
    /// A line through dots.
    Line,
    /// A grey line.
    Roof,
}

pub struct Series {
    pub label: String,
    pub colour: usize,
    pub mark: Mark,
    pub points: Vec<(f64, f64)>,
}

/// `guides` are dashed upright lines.
pub fn rows(rows: &[Row], x: Axis, guides: &[f64]) -> Result<Svg> {
    let labels: Vec<String> = rows.iter().map(|row| row.label.clone()).collect();
    let y = Axis::names("", &labels, usize::MAX).reversed();
    draw(rows.len() as u32 * ROW_HEIGHT + 70, |area| {
        let mut chart = frame(area, &x, &y, 80, guides)?;
        for (index, row) in rows.iter().enumerate() {
            let level = index as f64;
            let colour = colour(row.colour);
            let upright = |at: f64, half: f64| vec![(at, level - half), (at, level + half)];
            if let Some([low, high]) = row.whiskers {
                let strokes = [vec![(low, level), (high, level)], upright(low, 0.15), upright(high, 0.15)];
                chart.draw_series(strokes.map(|stroke| PathElement::new(stroke, colour)))?;
            }
            chart.draw_series(row.extremes.iter().flatten().map(|at| Circle::new((*at, level), 2, colour.filled())))?;
            if let Some([low, high]) = row.quartiles {
                let corners = [(low, level - 0.3), (high, level + 0.3)];
                chart.draw_series([Rectangle::new(corners, colour.mix(0.4).filled())])?;
                chart.draw_series([PathElement::new(upright(row.value, 0.3), colour.stroke_width(2))])?;
            } else {
                chart.draw_series([Circle::new((row.value, level), 4, colour.filled())])?;
            }
            let (right, height) = chart.backend_coord(&(x.range().end, level));
            area.draw_text(&row.figure, &beside(), (right + 8, height))?;
        }
        Ok(())
    })
}

/// `guides` are dashed upright lines.
pub fn series(series: &[Series], x: Axis, y: Axis, guides: &[f64]) -> Result<Svg> {
    let labels: Vec<String> = series.iter().map(|series| shorten(&series.label)).collect();
    let legend_width = 50 + LETTER_WIDTH * labels.iter().map(|label| label.chars().count() as u32).max().unwrap_or(0);
    draw((series.len() as u32 * ROW_HEIGHT + 30).max(380), |area| {
        let mut chart = frame(area, &x, &y, legend_width, guides)?;
        for (index, (series, label)) in series.iter().zip(&labels).enumerate() {
            let colour = if series.mark == Mark::Roof { GUIDE } else { colour(series.colour) };
            let left = (WIDTH - legend_width) as i32 + 12;
            let level = 20 + index as i32 * ROW_HEIGHT as i32;
            if matches!(series.mark, Mark::Line | Mark::Roof) {
                chart.draw_series(LineSeries::new(series.points.iter().copied(), colour.stroke_width(2)))?;
                area.draw(&PathElement::new([(left, level), (left + 20, level)], colour.stroke_width(2)))?;
            }
            if series.mark != Mark::Roof {
                let (radius, style) =
                    if series.mark == Mark::Rings { (7, colour.stroke_width(1)) } else { (4, colour.filled()) };
                chart.draw_series(series.points.iter().map(|point| Circle::new(*point, radius, style)))?;
                area.draw(&Circle::new((left + 10, level), radius, style))?;
            }
            area.draw_text(label, &beside(), (left + 26, level))?;
        }
        Ok(())
    })
}

fn draw(height: u32, content: impl FnOnce(&Area) -> Drawn) -> Result<Svg> {
    let mut markup = String::new();
    let area = SVGBackend::with_string(&mut markup, (WIDTH, height)).into_drawing_area();
    let drawn = area.fill(&WHITE).and_then(|()| content(&area)).and_then(|()| area.present());
    drawn.map_err(|cause| Error::Invalid(format!("cannot draw a plot: {cause}")))?;
    drop(area);
    Ok(Svg(markup))
}

fn frame<'a, 'b>(area: &'a Area<'b>, x: &Axis, y: &Axis, right_margin: u32, guides: &[f64]) -> Drawn<Chart<'a, 'b>> {
    let title_width = if y.title.is_empty() { 0 } else { 30 };
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(right_margin)
        .x_label_area_size(48)
        .y_label_area_size(16 + title_width + LETTER_WIDTH * y.longest_label() as u32)
        .build_cartesian_2d(x.clone(), y.clone())?;
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.08))
        .set_all_tick_mark_size(5)
        .label_style(FONT)
        .x_desc(&x.title)
        .y_desc(&y.title)
        .draw()?;
    for &at in guides {
        chart.draw_series(DashedLineSeries::new([(at, y.range().start), (at, y.range().end)], 5, 4, GUIDE.into()))?;
    }
    Ok(chart)
}

fn beside() -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center))
}

fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}
