//! Turns measurements into rates, and prints them as a table or as JSON.

use std::path::Path;

use anyhow::Result;
use coli_cuda::Roofline;
use serde_json::{Value, json};

use super::cases::Case;
use super::measure::Measurement;
use super::work::Work;

const NAME_WIDTH: usize = 38;

/// One case's results.
pub struct Row<'a> {
    pub case: &'a Case,
    pub ours: Result<Measurement>,
    pub other: Option<Result<Measurement>>,
}

/// What the results are set against.
pub struct Report<'a> {
    pub device: String,
    pub tier: &'static str,
    pub ceilings: Option<Roofline>,
    pub against: Option<&'a Path>,
}

/// A measurement in the units that are reported.
struct Figures {
    microseconds: f64,
    gigabytes_per_second: f64,
    teraops_per_second: f64,
    /// The share of the ceiling that binds, and that ceiling's name.
    share: Option<(f64, &'static str)>,
}

impl Figures {
    fn new(work: Work, seconds: f64, ceilings: Option<Roofline>) -> Self {
        let floor = ceilings.and_then(|ceilings| {
            let floors = [
                (work.memory_bytes as f64 / ceilings.memory, "memory"),
                (work.bus_bytes as f64 / ceilings.bus, "bus"),
                ((work.operations * work.int8_cost) as f64 / ceilings.int8, "int8"),
            ];
            floors.into_iter().filter(|floor| floor.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
        });
        Self {
            microseconds: seconds * 1e6,
            gigabytes_per_second: work.memory_bytes as f64 / seconds / 1e9,
            teraops_per_second: work.operations as f64 / seconds / 1e12,
            share: floor.map(|(floor, name)| (floor / seconds, name)),
        }
    }
}

fn error_cell(measurement: &Measurement) -> String {
    measurement.error.map_or("-".to_owned(), |error| format!("{error:.1e}"))
}

impl Report<'_> {
    pub fn title(&self) -> String {
        format!("{}, {} tier", self.device, self.tier)
    }

    pub fn heading(&self) -> String {
        let mut text = self.title();
        if let Some(Roofline { memory, bus, int8, .. }) = self.ceilings {
            let (memory, bus, int8) = (memory / 1e9, bus / 1e9, int8 / 1e12);
            text += &format!(
                "\nceilings: memory {memory:.0} GB/s, bus {bus:.1} GB/s, int8 {int8:.0} TOP/s"
            );
        }
        let mut other_columns = "";
        if let Some(path) = self.against {
            text += &format!("\nother: {}", path.display());
            other_columns = "    other us    error  speedup";
        }
        let columns = "        us    GB/s   TOP/s   of ceiling    error";
        format!("{text}\n{:NAME_WIDTH$}{columns}{other_columns}", "case")
    }

    pub fn line(&self, Row { case, ours, other }: &Row) -> String {
        let our_cells = match ours {
            Err(why) => format!("  {why:#}"),
            Ok(ours) => {
                let figures = Figures::new(case.work(), ours.seconds, self.ceilings);
                let share =
                    figures.share.map(|(share, name)| format!("{:.0}% {name:6}", share * 100.0));
                format!(
                    "{:10.2}{:8.1}{:8.1}{:>13}{:>9}",
                    figures.microseconds,
                    figures.gigabytes_per_second,
                    figures.teraops_per_second,
                    share.as_deref().unwrap_or("-"),
                    error_cell(ours)
                )
            }
        };
        let other_cells = match other {
            None => String::new(),
            Some(Err(why)) => format!("    other {why:#}"),
            Some(Ok(other)) => {
                let speedup =
                    ours.as_ref().map(|ours| format!("{:8.2}x", other.seconds / ours.seconds));
                let (time, error) = (other.seconds * 1e6, error_cell(other));
                format!("{time:12.2}{error:>9}{}", speedup.unwrap_or_default())
            }
        };
        format!("{:NAME_WIDTH$}{our_cells}{other_cells}", case.name)
    }

    pub fn json(&self, rows: &[Row]) -> Value {
        let cases = rows.iter().map(|Row { case, ours, other }| {
            json!({
                "name": case.name,
                "rows": case.rows,
                "ours": self.outcome_json(case, ours),
                "other": other.as_ref().map(|other| self.outcome_json(case, other)),
            })
        });
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "device": self.device,
            "tier": self.tier,
            "against": self.against.map(Path::to_string_lossy),
            "ceilings": self.ceilings.map(|ceilings| json!({
                "memory_gb_per_s": ceilings.memory / 1e9,
                "bus_gb_per_s": ceilings.bus / 1e9,
                "int8_top_per_s": ceilings.int8 / 1e12,
            })),
            "cases": cases.collect::<Value>(),
        })
    }

    fn outcome_json(&self, case: &Case, outcome: &Result<Measurement>) -> Value {
        let measurement = match outcome {
            Ok(measurement) => measurement,
            Err(why) => return json!({ "failure": format!("{why:#}") }),
        };
        let figures = Figures::new(case.work(), measurement.seconds, self.ceilings);
        let (share, ceiling) = figures.share.unzip();
        json!({
            "us": figures.microseconds,
            "gb_per_s": figures.gigabytes_per_second,
            "top_per_s": figures.teraops_per_second,
            "share": share,
            "ceiling": ceiling,
            "error": measurement.error,
        })
    }
}
