//! Every setting, read from a value set through the API or else from the environment.

use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::RwLock;

use crate::backend::Precision;
use crate::error::{Error, Result, ensure};
use crate::log::Level;

/// A setting. `docs/settings.md` gives the values and effect of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// `COLI_CUDA_BACKEND`
    Backend,
    /// `COLI_CUDA_DEVICE_MAP`
    DeviceMap,
    /// `COLI_CUDA_TIER`
    Tier,
    /// `COLI_CUDA_INT4_MMA`
    Int4Mma,
    /// `COLI_CUDA_COPY_THREADS`
    CopyThreads,
    /// `COLI_CUDA_LIMBS`
    Limbs,
    /// `COLI_CUDA_TC_INT4`
    TcInt4,
    /// `COLI_CUDA_TC_MIN_ROWS`
    TcMinRows,
    /// `COLI_CUDA_PROFILE`
    Profile,
    /// `COLI_CUDA_LOG`
    Log,
    /// `COLI_GPU_FAIL_AFTER`
    FailAfter,
    /// `COLI_CUDA_SUMMARY`
    Summary,
}

/// In the order of the enum, which indexes it.
const NAMES: [(Setting, &str); 12] = [
    (Setting::Backend, "COLI_CUDA_BACKEND"),
    (Setting::DeviceMap, "COLI_CUDA_DEVICE_MAP"),
    (Setting::Tier, "COLI_CUDA_TIER"),
    (Setting::Int4Mma, "COLI_CUDA_INT4_MMA"),
    (Setting::CopyThreads, "COLI_CUDA_COPY_THREADS"),
    (Setting::Limbs, "COLI_CUDA_LIMBS"),
    (Setting::TcInt4, "COLI_CUDA_TC_INT4"),
    (Setting::TcMinRows, "COLI_CUDA_TC_MIN_ROWS"),
    (Setting::Profile, "COLI_CUDA_PROFILE"),
    (Setting::Log, "COLI_CUDA_LOG"),
    (Setting::FailAfter, "COLI_GPU_FAIL_AFTER"),
    (Setting::Summary, "COLI_CUDA_SUMMARY"),
];

static OVERRIDES: RwLock<[Option<String>; NAMES.len()]> =
    RwLock::new([const { None }; NAMES.len()]);

const BACKENDS: &[(&str, BackendKind)] = &[("cuda", BackendKind::Cuda), ("cpu", BackendKind::Cpu)];
const TIERS: &[(&str, Tier)] =
    &[("portable", Tier::Portable), ("mma", Tier::Mma), ("wgmma", Tier::Wgmma)];
const INT4_MMAS: &[(&str, Int4Mma)] = &[("s4", Int4Mma::S4), ("s8", Int4Mma::S8)];
const LIMBS: &[(&str, Precision)] = &[("3", Precision::ThreeLimbs), ("2", Precision::TwoLimbs)];
const LOG_LEVELS: &[(&str, Option<Level>)] = &[
    ("off", None),
    ("error", Some(Level::Error)),
    ("info", Some(Level::Info)),
    ("refusals", Some(Level::Refusal)),
];

const DEFAULT_TC_MIN_ROWS: i64 = 8;
const MAX_COPY_THREADS: usize = 64;

impl Setting {
    /// The setting whose environment variable is `name`.
    pub fn from_name(name: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, known)| *known == name);
        found
            .map(|&(setting, _)| setting)
            .ok_or_else(|| Error::invalid(format!("unknown setting {name:?}")))
    }

    /// The name of the setting's environment variable.
    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    /// Overrides the environment for the whole process. `None` hands the setting back to it.
    pub fn set(self, value: Option<&str>) -> Result<()> {
        if let Some(text) = value.filter(|text| !text.is_empty()) {
            self.validate(text)?;
        }
        OVERRIDES.write()[self as usize] = value.map(str::to_owned);
        Ok(())
    }

    fn validate(self, text: &str) -> Result<()> {
        match self {
            Self::Backend => self.choose(text, BACKENDS).map(drop),
            Self::DeviceMap => parse_device_map(text).map(drop),
            Self::Tier => self.choose(text, TIERS).map(drop),
            Self::Int4Mma => self.choose(text, INT4_MMAS).map(drop),
            Self::CopyThreads => parse_copy_threads(text).map(drop),
            Self::Limbs => self.choose(text, LIMBS).map(drop),
            Self::Log => self.choose(text, LOG_LEVELS).map(drop),
            Self::TcInt4 | Self::TcMinRows | Self::Profile | Self::FailAfter | Self::Summary => {
                ensure!(
                    text.parse::<i32>().is_ok(),
                    "{} must be an integer, got {text:?}",
                    self.name()
                );
                Ok(())
            }
        }
    }

    /// The current text. An empty one counts as unset.
    fn text(self) -> Option<String> {
        let set = OVERRIDES.read()[self as usize].clone();
        set.or_else(|| Some(std::env::var_os(self.name())?.to_string_lossy().into_owned()))
            .filter(|text| !text.is_empty())
    }

    fn number(self) -> Option<i64> {
        self.text().map(|text| leading_integer(&text))
    }

    fn is_on(self) -> bool {
        self.number().is_some_and(|number| number != 0)
    }

    fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.text().map(|text| self.choose(&text, choices)).transpose()
    }

    fn choose<T: Copy>(self, text: &str, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            Error::invalid(format!(
                "{} must be one of {}, got {text:?}",
                self.name(),
                names.join(", ")
            ))
        })
    }
}

/// What computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendKind {
    /// NVIDIA GPUs.
    #[default]
    Cuda,
    /// Plain loops that sum in f64: slow, and the reference for the kernels.
    Cpu,
}

/// A family of kernels. All tiers read the same resident weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// `dp4a` and f32 arithmetic, without tensor cores.
    Portable,
    /// `mma.sync` tensor cores, within 99 KiB of shared memory.
    Mma,
    /// Hopper's `wgmma` for batches.
    Wgmma,
}

impl Tier {
    /// The tier's value in `COLI_CUDA_TIER`.
    pub fn name(self) -> &'static str {
        TIERS[self as usize].0
    }
}

/// The instruction that multiplies int4 activations. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Mma {
    /// 4-bit tensor cores, which GPUs from sm_90 on only emulate.
    S4,
    /// The same integers through 8-bit arithmetic.
    S8,
}

/// The settings that are fixed when devices are opened. `None` means automatic.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// What computes.
    pub backend: BackendKind,
    /// The physical GPU behind each ordinal.
    pub device_map: Option<Vec<i32>>,
    /// The kernels to use instead of the best that the GPU can run.
    pub tier: Option<Tier>,
    /// The instruction for int4 activations.
    pub int4_mma: Option<Int4Mma>,
    /// Threads that help the calling one with large host copies.
    pub copy_threads: Option<usize>,
}

impl Config {
    /// The current settings. Also checks those that are read on each call, so a typo fails early.
    pub fn from_settings() -> Result<Self> {
        precision()?;
        Setting::Log.choice(LOG_LEVELS)?;
        Ok(Self {
            backend: Setting::Backend.choice(BACKENDS)?.unwrap_or_default(),
            device_map: Setting::DeviceMap.text().as_deref().map(parse_device_map).transpose()?,
            tier: Setting::Tier.choice(TIERS)?,
            int4_mma: Setting::Int4Mma.choice(INT4_MMAS)?,
            copy_threads: Setting::CopyThreads
                .text()
                .as_deref()
                .map(parse_copy_threads)
                .transpose()?,
        })
    }
}

fn parse_device_map(text: &str) -> Result<Vec<i32>> {
    let map: Option<Vec<_>> =
        text.split(',').map(|entry| entry.trim().parse::<u16>().ok().map(i32::from)).collect();
    map.ok_or_else(|| {
        Error::invalid(format!(
            "COLI_CUDA_DEVICE_MAP must list GPU numbers, as in 0,0; got {text:?}"
        ))
    })
}

fn parse_copy_threads(text: &str) -> Result<usize> {
    text.parse().ok().filter(|&count| count <= MAX_COPY_THREADS).ok_or_else(|| {
        Error::invalid(format!(
            "COLI_CUDA_COPY_THREADS must be 0 to {MAX_COPY_THREADS}, got {text:?}"
        ))
    })
}

/// Reads a number as C's `atoi` does, because that is what colibri's users are used to.
fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let sign = usize::from(text.starts_with(['+', '-']));
    let digits = text[sign..].bytes().take_while(u8::is_ascii_digit).count();
    text[..sign + digits].parse().unwrap_or(0)
}

/// How finely activations are rounded, unless the int4 mode applies.
pub(crate) fn precision() -> Result<Precision> {
    Ok(Setting::Limbs.choice(LIMBS)?.unwrap_or(Precision::ThreeLimbs))
}

/// The rows that every expert needs for the int4 mode, if that mode is on.
pub(crate) fn int4_min_rows() -> Option<i64> {
    Setting::TcInt4.is_on().then(|| Setting::TcMinRows.number().unwrap_or(DEFAULT_TC_MIN_ROWS))
}

/// Whether expert groups time their phases.
pub(crate) fn profiling() -> bool {
    Setting::Profile.is_on()
}

/// Whether calls are counted and timed.
pub(crate) fn summary_wanted() -> bool {
    Setting::Summary.is_on()
}

/// The most talkative level that reaches stderr.
pub(crate) fn log_level() -> Option<Level> {
    Setting::Log.choice(LOG_LEVELS).ok().flatten().unwrap_or(Some(Level::Info))
}

/// Fails once `COLI_GPU_FAIL_AFTER` compute calls have passed, so hosts can test their fallbacks.
pub(crate) fn pass_fault_gate() -> Result<()> {
    static PASSED: AtomicI64 = AtomicI64::new(0);
    if let Some(limit) = Setting::FailAfter.number() {
        let passed = PASSED.fetch_add(1, Ordering::Relaxed);
        ensure!(passed < limit, "failure injected by COLI_GPU_FAIL_AFTER={limit}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for (setting, name) in NAMES {
            assert_eq!(setting.name(), name);
            assert_eq!(Setting::from_name(name), Ok(setting));
        }
        for &(name, tier) in TIERS {
            assert_eq!(tier.name(), name);
        }
    }

    #[test]
    fn numbers_parse_as_atoi_does() {
        for (text, number) in [("12", 12), (" -3x", -3), ("+7", 7), ("on", 0), ("-", 0), ("é", 0)]
        {
            assert_eq!(leading_integer(text), number, "{text}");
        }
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (setting, name) in NAMES {
            let error = setting.set(Some("nonsense")).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}
