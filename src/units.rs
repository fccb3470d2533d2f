//! Durations, times and sizes, as people type them. Every option reads them here.

use std::time::{Duration, SystemTime};

use chrono::{DateTime, FixedOffset, NaiveDateTime};

use crate::{Error, Result};

/// Parses a duration such as `10m`, `10 min` or `1h30m`, in any letter case, or one of Slurm's
/// `hours:minutes:seconds`, `days-hours`, `days-hours:minutes` and `days-hours:minutes:seconds`.
///
/// # Errors
///
/// [`Error::Invalid`] for anything else. That includes Slurm's `90` and `04:00`, which it reads as
/// minutes, and many people as seconds and hours.
pub fn parse_duration(text: &str) -> Result<Duration> {
    // In lower case, because `M` would be months.
    let with_units = humantime::parse_duration(text.to_lowercase().trim()).ok();
    with_units.or(slurm_duration(text.trim())).ok_or_else(|| {
        let why = ambiguity(text).map_or(String::new(), |why| format!(": {why}"));
        Error::invalid(format!(
            "{text:?} is not a duration{why}; use forms like `90s`, `10m`, `10 min`, `1h30m`, \
             `04:00:00` or `1-12:00:00`"
        ))
    })
}

fn slurm_duration(text: &str) -> Option<Duration> {
    let (days, clock) = match text.split_once('-') {
        // With more digits it is a year and a month.
        Some((days, clock)) if days.len() <= 3 => (Some(number(days)?), numbers(clock)?),
        _ => (None, numbers(text)?),
    };
    let (hours, minutes, seconds) = match (days, &*clock) {
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (Some(_), &[hours]) => (hours, 0, 0),
        _ => return None,
    };
    let hours = days.unwrap_or(0) * 24 + hours;
    Some(Duration::from_secs((hours * 60 + minutes) * 60 + seconds))
}

/// Digits alone, and so few that a sum of seconds cannot overflow.
fn number(text: &str) -> Option<u64> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse::<u32>().ok().filter(|_| digits).map(u64::from)
}

fn numbers(text: &str) -> Option<Vec<u64>> {
    text.split(':').map(number).collect()
}

/// Parses a date and a time with a zone: `Z`, `UTC` or an offset. The seconds may be left out.
pub(crate) fn parse_time(text: &str) -> Option<SystemTime> {
    let upper = text.trim().to_uppercase();
    let to_the_minute = |_| DateTime::parse_from_str(&upper.replacen(' ', "T", 1), "%FT%R %#z");
    let time = (upper.parse::<DateTime<FixedOffset>>()).or_else(to_the_minute);
    time.ok().map(SystemTime::from)
}

/// Why `text` is refused, if it could be read as more than one duration or time.
pub(crate) fn ambiguity(text: &str) -> Option<String> {
    let text = text.trim().to_uppercase().replacen(' ', "T", 1);
    let is_local = |format| NaiveDateTime::parse_from_str(&text, format).is_ok();
    match numbers(&text).as_deref() {
        Some([count]) if *count > 0 => Some(format!(
            "it could be seconds (`{count}s`) or, as for Slurm, minutes (`{count}m`)"
        )),
        Some([first, second]) => Some(format!(
            "it could be hours and minutes (`{first}h{second}m`) or, as for Slurm, minutes and \
             seconds (`{first}m{second}s`)"
        )),
        _ if is_local("%FT%T%.f") || is_local("%FT%R") => Some("it has no time zone".into()),
        _ => None,
    }
}

/// Parses a number of bytes, such as `4096`, `4GB` (powers of 1,000) or `1.5 GiB` (powers of
/// 1,024), in any letter case.
///
/// # Errors
///
/// [`Error::Invalid`] for anything else. That includes `4G`, which programs read in both ways.
pub fn parse_size(text: &str) -> Result<usize> {
    let size = text.trim();
    // The parser rounds these digits up past the largest number, which gives 0 or a panic.
    let digits = size.replace(|c: char| !c.is_ascii_digit(), "");
    let wraps = (digits.split_once(&u64::MAX.to_string())).is_some_and(|(_, r)| !r.is_empty());
    let bytes = (!wraps)
        .then(|| parse_size::parse_size(size).ok())
        .flatten();
    let advice = match bytes.and_then(|bytes| usize::try_from(bytes).ok()) {
        Some(_) if size.ends_with(|last: char| "KMGTPE".contains(last.to_ascii_uppercase())) => {
            format!("write `{size}B` for powers of 1,000, or `{size}iB` for powers of 1,024")
        }
        Some(bytes) => return Ok(bytes),
        None => "use bytes, or forms like `500MB`, `4GB` or `1.5GiB`".into(),
    };
    Err(Error::invalid(format!("{text:?} is not a size; {advice}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::assert_says;
    use crate::{Deadline, Interval};

    #[test]
    fn slurms_durations_mean_the_same_in_every_option() {
        for (text, seconds) in [
            ("04:00:00", 14_400),
            (" 4:5:6\n", 14_706),
            ("100:00:00", 360_000),
            ("00:90:00", 5_400),
            ("1-12", 129_600),
            ("1-12:30", 131_400),
            ("1-12:00:00", 129_600),
            ("0-00:00:07", 7),
        ] {
            let time = Duration::from_secs(seconds);
            assert_eq!(parse_duration(text).unwrap(), time, "{text}");
            assert_eq!(text.parse::<Deadline>().unwrap(), Deadline::After(time));
            for text in [text, &format!("time:{text}")] {
                assert_eq!(text.parse::<Interval>().unwrap(), Interval::time(time));
            }
        }
        assert_eq!("UNLIMITED".parse::<Deadline>().unwrap(), Deadline::None);
        for text in [
            "1-", "-1", "1:2:3:4", "1::3", "+1:00:00", "2030-01", "1-2-3",
        ] {
            assert_says(parse_duration(text).unwrap_err(), &[text, "`04:00:00`"]);
        }
    }

    #[test]
    fn ambiguous_forms_are_refused_with_both_readings() {
        let both = ["`4h30m`", "`4m30s`"];
        assert_says(parse_duration("04:30").unwrap_err(), &both);
        assert_says("04:30".parse::<Deadline>().unwrap_err(), &both);
        assert_says("04:30".parse::<Interval>().unwrap_err(), &both);
        assert_says(parse_duration("90").unwrap_err(), &["`90s`", "`90m`"]);
        assert_says(parse_size("4G").unwrap_err(), &["`4GB`", "`4GiB`"]);
        for text in ["2030-01-31T18:00:00", "2030-01-31 18:00"] {
            assert_says(text.parse::<Deadline>().unwrap_err(), &["no time zone"]);
        }
    }

    #[test]
    fn offset_is_taken_off_the_time() {
        let at = Deadline::At(SystemTime::UNIX_EPOCH + Duration::from_secs(1_896_112_800));
        for text in [
            "2030-01-31T18:00:00Z",
            "2030-01-31 18:00:00.000z",
            "2030-01-31 18:00:00 UTC",
            "2030-01-31T18:00Z",
            "2030-01-31T19:00:00+01:00",
            "2030-01-31 13:00:00 -0500",
            "2030-01-31 23:30+05:30",
            "2030-02-01T03:00+09",
        ] {
            assert_eq!(text.parse::<Deadline>().unwrap(), at, "{text}");
        }
        assert_eq!(parse_time("2030-02-30T18:00:00+01:00"), None);
    }

    #[test]
    fn bare_count_is_an_interval_in_steps() {
        let five = Interval::steps(5).unwrap();
        assert_eq!(" 5 ".parse::<Interval>().unwrap(), five);
        for text in ["0", "-5", "2.5"] {
            assert_says(text.parse::<Interval>().unwrap_err(), &["at least 1"]);
        }
    }

    #[test]
    fn sizes_are_decimal_or_binary() {
        let sizes =
            ["4096", "4GB", " 4 gb ", "4GiB", "1.5KiB", "0"].map(|t| parse_size(t).unwrap());
        let giga = 1_000_000_000;
        assert_eq!(sizes, [4096, 4 * giga, 4 * giga, 4 << 30, 1536, 0]);
        assert_eq!(parse_size(&usize::MAX.to_string()).unwrap(), usize::MAX);
        let wrapping = ["184467440737095516159", "1.844_67440737095516155GB"];
        let malformed = ["", "GB", "-1GB", "1,5GB", "4 gigs", "99999EB"];
        for text in malformed.into_iter().chain(wrapping) {
            assert_says(parse_size(text).unwrap_err(), &["`4GB`"]);
        }
    }
}
