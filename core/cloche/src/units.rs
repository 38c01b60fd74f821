//! Sizes and durations as people write them.

use std::time::Duration;

use crate::{Result, invalid, quoted};

/// Reads `512M`, `1.5G` or `2GiB` as mebibytes. Every unit is a power of 1,024.
pub fn parse_mebibytes(text: &str) -> Result<u32> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let factor = match unit.trim().to_ascii_lowercase().as_str() {
        "m" | "mb" | "mi" | "mib" => Some(1.0),
        "g" | "gb" | "gi" | "gib" => Some(1024.0),
        _ => None,
    };
    let mebibytes = number.parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    mebibytes
        .filter(|mebibytes| *mebibytes <= f64::from(u32::MAX))
        .map(|mebibytes| mebibytes as u32)
        .ok_or_else(|| {
            invalid(format!("{} is not a size", quoted(text)), "give a number and a unit: `512M`, `2G`")
        })
}

/// Reads `500B`, `64K`, `10M` or `1GiB` as bytes. Every unit is a power of 1,024.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        _ => None,
    };
    number
        .parse::<u64>()
        .ok()
        .zip(shift)
        .and_then(|(number, shift)| number.checked_mul(1 << shift))
        .ok_or_else(|| {
            invalid(format!("{} is not a size", quoted(text)), "give a whole number and a unit: `64K`, `10M`")
        })
}

/// Reads `30s`, `1.5s`, `10m` or `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // To humantime, `M` is months; nobody means that here.
    seconds.or_else(|| humantime::parse_duration(&text.to_ascii_lowercase()).ok()).ok_or_else(|| {
        invalid(format!("{} is not a duration", quoted(text)), "give a number and a unit: `30s`, `10m`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit() {
        for (text, mebibytes) in [("512M", 512), ("1.5g", 1536), ("2 GiB", 2048), ("256mb", 256)] {
            assert_eq!(parse_mebibytes(text), Ok(mebibytes));
        }
        for text in ["512", "", "G", "-1G", "1,5G", "1e3M", "9999999999G", "1.2.3G"] {
            assert!(parse_mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, milliseconds) in [("30", 30_000), ("1.5s", 1500), ("10M", 600_000), ("1m 1s", 61_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(milliseconds)));
        }
        for text in ["", "-1", "soon", "nan", "inf", "1e99"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
