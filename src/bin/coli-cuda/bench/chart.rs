//! Time against batch size as a log-log SVG.
//!
//! The background is transparent and every colour is a mid-tone, to suit light and dark pages.

use std::str::FromStr;

use anyhow::{Context, ensure};

use super::measure::Measurement;
use super::report::{Report, Row};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 440.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 62.0;
const BOTTOM: f64 = HEIGHT - 48.0;
const INK: &str = "#7a828c";
const COLOURS: [&str; 4] = ["#2f81f7", "#d9730d", "#1f9d6b", "#a371f7"];

/// What a line shows, as its SVG attributes.
const OURS: &str = r#"stroke-width="2.2""#;
const OTHER: &str = r#"stroke-width="2" stroke-dasharray="2 3""#;
const FLOOR: &str = r#"stroke-dasharray="7 4""#;
/// A dash of no length with round ends is a dot, at the start of a short line.
const DOT: &str = r#"stroke-width="9" stroke-linecap="round" stroke-dasharray="0 99""#;

/// (rows, microseconds)
type Point = (f64, f64);

/// Times that were measured elsewhere, as `NAME:ROWS=MICROSECONDS,...`.
#[derive(Clone)]
pub struct Recorded {
    name: String,
    points: Vec<Point>,
}

impl FromStr for Recorded {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str = "the form is NAME:ROWS=MICROSECONDS,...";
        let (name, list) = text.rsplit_once(':').context(FORM)?;
        let point = |pair: &str| {
            let (rows, time) = pair.split_once('=').context(FORM)?;
            let (rows, time): (u32, f64) = (rows.parse()?, time.parse()?);
            ensure!(rows > 0 && time.is_normal() && time > 0.0, "{pair} is not positive");
            Ok((rows.into(), time))
        };
        Ok(Self {
            name: name.into(),
            points: list.split(',').map(point).collect::<Result<_, _>>()?,
        })
    }
}

struct Curve {
    colour: &'static str,
    style: &'static str,
    points: Vec<Point>,
}

/// The plotted ranges: powers of two from 0 across, and powers of ten up.
struct Axes {
    octaves: i32,
    decades: (i32, i32),
}

impl Axes {
    fn around(curves: &[Curve]) -> Self {
        let points = || curves.iter().flat_map(|curve| &curve.points);
        let octaves = points().map(|point| point.0.log2().ceil() as i32).fold(1, i32::max);
        let decades = || points().map(|point| point.1.log10().floor() as i32);
        Self { octaves, decades: (decades().min().unwrap_or(0), decades().max().unwrap_or(0) + 1) }
    }

    fn place(&self, (rows, time): Point) -> Point {
        let across = rows.log2() / f64::from(self.octaves);
        let (low, high) = self.decades;
        let up = (time.log10() - f64::from(low)) / f64::from(high - low);
        (LEFT + across * (RIGHT - LEFT), BOTTOM - up * (BOTTOM - TOP))
    }

    fn draw(&self) -> String {
        const GRID: &str = r#"stroke-opacity=".3""#;
        let mut svg =
            text(((LEFT + RIGHT) / 2.0, HEIGHT - 8.0), "middle", INK, "rows in the batch");
        for rows in (0..=self.octaves).map(|octave| 2f64.powi(octave)) {
            let (x, _) = self.place((rows, 1.0));
            svg += &line(&[(x, TOP), (x, BOTTOM)], INK, GRID);
            svg += &text((x, BOTTOM + 18.0), "middle", INK, &rows.to_string());
        }
        for time in (self.decades.0..=self.decades.1).map(|decade| 10f64.powi(decade)) {
            let (_, y) = self.place((1.0, time));
            let label =
                if time < 1e3 { format!("{time} µs") } else { format!("{} ms", time / 1e3) };
            svg += &line(&[(LEFT, y), (RIGHT, y)], INK, GRID);
            svg += &text((LEFT - 8.0, y + 4.0), "end", INK, &label);
        }
        svg
    }
}

fn text((x, y): Point, anchor: &str, colour: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(
        "<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\" fill=\"{colour}\">{words}</text>\n"
    )
}

fn line(points: &[Point], colour: &str, style: &str) -> String {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline points=\"{}\" stroke=\"{colour}\" {style}/>\n", points.join(" "))
}

/// One line of (colour, style, label) entries above the plot.
fn legend(entries: &[(&str, &str, &str)]) -> String {
    const CHARACTER_WIDTH: f64 = 6.4;
    let (mut svg, mut x, y) = (String::new(), 12.0, TOP - 20.0);
    for (colour, style, label) in entries {
        svg += &line(&[(x, y), (x + 18.0, y)], colour, style);
        svg += &text((x + 23.0, y + 4.0), "start", colour, label);
        x += 36.0 + CHARACTER_WIDTH * label.len() as f64;
    }
    svg
}

pub fn draw(report: &Report, rows: &[Row], recorded: Option<&Recorded>) -> String {
    let time = |outcome: &anyhow::Result<Measurement>| Some(outcome.as_ref().ok()?.seconds);
    let floor = |row: &Row| Some(row.case.work().memory_bytes as f64 / report.ceilings?.memory);
    let (mut curves, mut entries) = (Vec::new(), Vec::new());
    let all_series = rows.chunk_by(|a, b| a.case.series == b.case.series);
    for (series, colour) in all_series.zip(COLOURS.into_iter().cycle()) {
        let mut add = |style, seconds: &dyn Fn(&Row) -> Option<f64>| {
            let point = |row: &Row| Some((row.case.rows as f64, seconds(row)? * 1e6));
            curves.push(Curve { colour, style, points: series.iter().filter_map(point).collect() });
        };
        add(FLOOR, &floor);
        add(OTHER, &|row| time(row.other.as_ref()?));
        add(OURS, &|row| time(&row.ours));
        entries.push((colour, OURS, series[0].case.series.as_str()));
    }
    if let Some(Recorded { name, points }) = recorded {
        curves.extend(points.iter().map(|&point| Curve {
            colour: INK,
            style: DOT,
            points: vec![point],
        }));
        entries.push((INK, DOT, name));
    }
    curves.retain(|curve| !curve.points.is_empty());
    for (style, label) in [(FLOOR, "memory floor"), (OTHER, "other library")] {
        if curves.iter().any(|curve| curve.style == style) {
            entries.push((INK, style, label));
        }
    }

    let axes = Axes::around(&curves);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" \
         width=\"{WIDTH}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"none\">\n"
    );
    svg += &text((12.0, 20.0), "start", INK, &format!("Time of one call: {}", report.title()));
    svg += &legend(&entries);
    svg += &axes.draw();
    for Curve { colour, style, points } in &curves {
        let mut placed: Vec<_> = points.iter().map(|&point| axes.place(point)).collect();
        if *style == DOT {
            placed.push((placed[0].0 + 1.0, placed[0].1));
        }
        svg += &line(&placed, colour, style);
    }
    svg + "</svg>\n"
}
