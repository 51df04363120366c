//! Every setting, read from a value set through the API or else from the environment.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::error::{Error, Result, ensure};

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
    /// `COLI_CUDA_SCRATCH_MIB`
    ScratchMib,
    /// `COLI_CUDA_F16`
    F16,
}

/// In the order of the enum, which indexes it.
const NAMES: [(Setting, &str); 14] = [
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
    (Setting::ScratchMib, "COLI_CUDA_SCRATCH_MIB"),
    (Setting::F16, "COLI_CUDA_F16"),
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

const SWITCHES: &[(&str, bool)] = &[
    ("1", true),
    ("on", true),
    ("true", true),
    ("yes", true),
    ("0", false),
    ("off", false),
    ("false", false),
    ("no", false),
];

pub(crate) const DEFAULT_LOG_LEVEL: Option<Level> = Some(Level::Info);
/// `COLI_CUDA_F16` changes nothing in a call of up to this many rows.
pub(crate) const MOST_EXACT_ROWS: usize = 16;
const DEFAULT_TC_MIN_ROWS: u64 = 8;
const COPY_THREADS: RangeInclusive<usize> = 0..=64;
/// The least is what holds a row or a query of any model.
pub(crate) const SCRATCH_MIB: RangeInclusive<usize> = 128..=460;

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
            Self::CopyThreads => self.parse_within(text, COPY_THREADS).map(drop),
            Self::ScratchMib => self.parse_within(text, SCRATCH_MIB).map(drop),
            Self::Limbs => self.choose(text, LIMBS).map(drop),
            Self::Log => self.choose(text, LOG_LEVELS).map(drop),
            Self::TcInt4 | Self::Profile | Self::Summary | Self::F16 => {
                self.parse_switch(text).map(drop)
            }
            Self::TcMinRows => self.parse_count(text).map(drop),
            Self::FailAfter => self.parse_limit(text).map(drop),
        }
    }

    /// The current text. An empty one counts as unset.
    fn text(self) -> Option<String> {
        let set = OVERRIDES.read()[self as usize].clone();
        set.or_else(|| Some(std::env::var_os(self.name())?.to_string_lossy().into_owned()))
            .filter(|text| !text.is_empty())
    }

    /// The current value, or `None` if the setting is unset.
    fn read<T>(self, parse: impl FnOnce(Self, &str) -> Result<T>) -> Result<Option<T>> {
        self.text().map(|text| parse(self, &text)).transpose()
    }

    fn is_on(self) -> Result<bool> {
        Ok(self.read(Self::parse_switch)?.unwrap_or(false))
    }

    fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.read(|setting, text| setting.choose(text, choices))
    }

    fn within(self, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.read(|setting, text| setting.parse_within(text, range))
    }

    fn parse_within(self, text: &str, range: RangeInclusive<usize>) -> Result<usize> {
        text.trim().parse().ok().filter(|count| range.contains(count)).ok_or_else(|| {
            let (name, least, most) = (self.name(), range.start(), range.end());
            Error::invalid(format!("{name} must be {least} to {most}, got {text:?}"))
        })
    }

    /// Any integer but 0 is on, as in colibri.
    fn parse_switch(self, text: &str) -> Result<bool> {
        text.trim()
            .parse::<i64>()
            .map(|number| number != 0)
            .or_else(|_| self.choose(text, SWITCHES))
    }

    fn parse_count(self, text: &str) -> Result<u64> {
        let refusal = |_| Error::invalid(format!("{} must be a count, got {text:?}", self.name()));
        text.trim().parse().map_err(refusal)
    }

    /// A count, or `None` for a word that means off.
    fn parse_limit(self, text: &str) -> Result<Option<u64>> {
        if let Ok(count) = self.parse_count(text) {
            return Ok(Some(count));
        }
        let off = self.choose(text, SWITCHES) == Ok(false);
        ensure!(off, "{} must be a count or off, got {text:?}", self.name());
        Ok(None)
    }

    fn choose<T: Copy>(self, text: &str, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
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

/// How much a message matters. The numbers are those of the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Error = 1,
    Info = 2,
    Refusal = 3,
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

/// How an activation row is rounded, relative to its largest magnitude, for quantized weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    ThreeLimbs,
    TwoLimbs,
    Int4,
    /// One f16 where a kernel gains by that, and otherwise three limbs.
    F16,
}

impl Precision {
    /// The integer that the largest magnitude of a row becomes.
    pub fn amax_code(self) -> i32 {
        match self {
            Self::ThreeLimbs | Self::F16 => 127 << 16,
            Self::TwoLimbs => 127 << 8,
            Self::Int4 => 7,
        }
    }

    /// Whether outliers are multiplied in f32. The int4 mode's rounding is fixed by colibri.
    pub fn keeps_outliers(self) -> bool {
        self != Self::Int4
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
    /// Each device's scratch in MiB, which is taken as at least 128 and at most 460.
    pub scratch_mib: Option<usize>,
}

impl Config {
    /// The current settings. Also checks those that are read on each call, so a typo fails early.
    pub fn from_settings() -> Result<Self> {
        for (setting, _) in NAMES {
            setting.read(Setting::validate)?;
        }
        Ok(Self {
            backend: Setting::Backend.choice(BACKENDS)?.unwrap_or_default(),
            device_map: Setting::DeviceMap.text().as_deref().map(parse_device_map).transpose()?,
            tier: Setting::Tier.choice(TIERS)?,
            int4_mma: Setting::Int4Mma.choice(INT4_MMAS)?,
            copy_threads: Setting::CopyThreads.within(COPY_THREADS)?,
            scratch_mib: Setting::ScratchMib.within(SCRATCH_MIB)?,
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

/// How finely activations are rounded, unless the int4 mode applies.
pub(crate) fn precision() -> Result<Precision> {
    Ok(match Setting::Limbs.choice(LIMBS)?.unwrap_or(Precision::ThreeLimbs) {
        Precision::ThreeLimbs if may_round_to_f16()? => Precision::F16,
        limbs => limbs,
    })
}

/// Whether large batches may round their operands to f16.
pub(crate) fn may_round_to_f16() -> Result<bool> {
    Setting::F16.is_on()
}

/// The rows that every expert needs for the int4 mode, if that mode is on.
pub(crate) fn int4_min_rows() -> Result<Option<u64>> {
    if !Setting::TcInt4.is_on()? {
        return Ok(None);
    }
    Ok(Setting::TcMinRows.read(Setting::parse_count)?.or(Some(DEFAULT_TC_MIN_ROWS)))
}

/// Whether expert groups time their phases.
pub(crate) fn profiling() -> Result<bool> {
    Setting::Profile.is_on()
}

/// Whether calls are counted and timed. [`Config::from_settings`] has refused a bad value.
pub(crate) fn summary_wanted() -> bool {
    Setting::Summary.is_on() == Ok(true)
}

/// The most talkative level that reaches stderr, or `None` for off.
pub(crate) fn log_level() -> Result<Option<Level>> {
    Ok(Setting::Log.choice(LOG_LEVELS)?.unwrap_or(DEFAULT_LOG_LEVEL))
}

/// Fails once `COLI_GPU_FAIL_AFTER` compute calls have passed, so hosts can test their fallbacks.
pub(crate) fn pass_fault_gate() -> Result<()> {
    static PASSED: AtomicU64 = AtomicU64::new(0);
    if let Some(limit) = Setting::FailAfter.read(Setting::parse_limit)?.flatten() {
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
    fn words_and_numbers_mean_what_they_say() {
        for text in ["1", "2", " +7", "on", "TRUE", "Yes "] {
            assert_eq!(Setting::Summary.parse_switch(text), Ok(true), "{text}");
        }
        for text in ["Off", "false", "no"] {
            assert_eq!(Setting::Summary.parse_switch(text), Ok(false), "{text}");
            assert_eq!(Setting::FailAfter.parse_limit(text), Ok(None), "{text}");
        }
        assert_eq!(Setting::Summary.parse_switch("0"), Ok(false));
        assert_eq!(Setting::FailAfter.parse_limit("0"), Ok(Some(0)));
        assert_eq!(Setting::FailAfter.parse_limit(" 5000000000"), Ok(Some(5_000_000_000)));
        for text in ["on", "-1", "1e3", "0x10", "3 calls", "99999999999999999999"] {
            assert!(Setting::FailAfter.validate(text).is_err(), "{text}");
            assert!(Setting::TcMinRows.validate(text).is_err(), "{text}");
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
