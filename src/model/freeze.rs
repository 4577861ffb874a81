//! Freezes (time windows that stop promotion) and blocks (versions excluded from promotion).

use std::{fmt, str::FromStr};

use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time, Weekday},
    fmt::strtime,
    tz::TimeZone,
};
use serde::{Deserialize, Serialize};

use super::{
    Artifact, EnvName, InvalidValue, Selector, SharedMetadata,
    text::{define_validated_string, impl_string_serde},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Freeze {
    pub metadata: SharedMetadata,
    pub spec: FreezeSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FreezeSpec {
    /// Label selector for the environments to freeze. Defaults to all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    pub from: WallClockTime,
    /// Must use the same format as `from`.
    pub to: WallClockTime,
    pub time_zone: ZoneName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FreezeView {
    #[serde(flatten)]
    pub freeze: Freeze,
    pub status: Coverage,
}

/// The environments that a Freeze or Notifier applies to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    pub environment_count: usize,
    /// The first [`Self::MAX_NAMES`], sorted.
    pub environments: Vec<EnvName>,
}

impl Coverage {
    pub const MAX_NAMES: usize = 5;

    pub fn is_empty(&self) -> bool {
        self.environment_count == 0
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.environments.iter().map(EnvName::to_string).collect();
        match self.environment_count.saturating_sub(names.len()) {
            _ if self.is_empty() => f.write_str("no environment"),
            0 => f.write_str(&names.join(", ")),
            omitted_count => write!(f, "{} and {omitted_count} more", names.join(", ")),
        }
    }
}

/// A wall-clock time that occurs once (`2027-12-20 18:00`), yearly (`12-20 18:00`), weekly
/// (`Fri 18:00`) or daily (`18:00`).
#[derive(Debug, Clone, PartialEq)]
pub struct WallClockTime {
    original: String,
    recurrence: Recurrence,
    time: Time,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Recurrence {
    Once(Date),
    Yearly { month: i8, day: i8 },
    Weekly(Weekday),
    Daily,
}

impl FromStr for WallClockTime {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parse_with_format = |format: &str| {
            let parts = strtime::parse(format, text).ok()?;
            let day = match (parts.year(), parts.month().zip(parts.day()), parts.weekday()) {
                (Some(_), _, _) => {
                    Recurrence::Once(parts.to_date().ok().filter(|date| date.year() < 9000)?)
                }
                // Rejects February 29: in non-leap years the window would have no start or end.
                (None, Some((month, day)), _) => {
                    Date::new(2001, month, day).ok().map(|_| Recurrence::Yearly { month, day })?
                }
                (None, None, Some(weekday)) => Recurrence::Weekly(weekday),
                (None, None, None) => Recurrence::Daily,
            };
            Some(Self { original: text.to_owned(), recurrence: day, time: parts.to_time().ok()? })
        };
        let formats =
            ["%m-%d %H:%M", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M", "%a %H:%M", "%A %H:%M", "%H:%M"];
        formats.into_iter().find_map(parse_with_format).ok_or_else(|| {
            InvalidValue::new(
                text,
                "a time",
                "write 2027-12-20 18:00, or 12-20 18:00, Fri 18:00 or 18:00 to repeat",
            )
        })
    }
}

impl fmt::Display for WallClockTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.original)
    }
}

impl_string_serde!(WallClockTime);

impl WallClockTime {
    /// Returns the validation error for an abbreviated year, which parses as a year in the first
    /// millennium. Parsing accepts it, because a stored Freeze may have one.
    pub fn find_year_error(&self) -> Option<InvalidValue> {
        matches!(self.recurrence, Recurrence::Once(date) if date.year() < 1000).then(|| {
            let remedy = "write the year first and with four digits, like 2027-12-20 18:00";
            InvalidValue::new(&self.original, "a time", remedy)
        })
    }

    /// Iterates over occurrences from `start`: forward if `step` is 1, backward if it is -1.
    fn iter_occurrences(&self, start: Date, step: i64) -> impl Iterator<Item = DateTime> {
        let (start, day_count) = match self.recurrence {
            Recurrence::Once(date) => (date, 1),
            Recurrence::Yearly { .. } => (start, 368),
            Recurrence::Weekly(_) | Recurrence::Daily => (start, 9),
        };
        let matches_date = |date: &Date| match self.recurrence {
            Recurrence::Yearly { month, day } => (date.month(), date.day()) == (month, day),
            Recurrence::Weekly(weekday) => date.weekday() == weekday,
            Recurrence::Once(_) | Recurrence::Daily => true,
        };
        let dates = start.series(jiff::Span::new().days(step)).take(day_count);
        dates.filter(matches_date).map(|date| date.to_datetime(self.time))
    }
}

impl FreezeSpec {
    /// Returns the validation error for `to` if `from` and `to` are not a valid window.
    pub fn find_window_error(&self) -> Option<&'static str> {
        let from = &self.from;
        let to = &self.to;
        match (from.recurrence, to.recurrence) {
            (a, b) if std::mem::discriminant(&a) != std::mem::discriminant(&b) => {
                Some("must have the same form as `from`")
            }
            (Recurrence::Once(a), Recurrence::Once(b)) if (b, to.time) <= (a, from.time) => {
                Some("must be later than `from`")
            }
            (a, b) if (a, from.time) == (b, to.time) => Some("must differ from `from`"),
            _ => None,
        }
    }

    /// Whether the window occurs once and is over at `now`.
    pub fn has_expired(&self, now: Timestamp) -> bool {
        let Recurrence::Once(date) = self.to.recurrence else { return false };
        let zone = self.time_zone.to_time_zone();
        let end = zone.to_ambiguous_timestamp(date.to_datetime(self.to.time)).later();
        end.is_ok_and(|end| end <= now)
    }

    /// Returns the end of the window that contains `now`, if any. Both bounds are wall-clock times.
    /// A time that daylight saving repeats or skips resolves to the longer window.
    pub fn get_active_window_end(&self, now: Timestamp) -> Option<Timestamp> {
        let zone = self.time_zone.to_time_zone();
        let to_start_timestamp = |at: DateTime| zone.to_ambiguous_timestamp(at).earlier().ok();
        let tomorrow = zone.to_datetime(now).date().tomorrow().ok()?;
        let mut starts = self.from.iter_occurrences(tomorrow, -1);
        let start =
            starts.find(|start| to_start_timestamp(*start).is_some_and(|start| start <= now))?;
        let end = self.to.iter_occurrences(start.date(), 1).find(|end| *end > start)?;
        zone.to_ambiguous_timestamp(end).later().ok().filter(|end| now < *end)
    }
}

define_validated_string!(
    /// A name from the IANA time zone database.
    ZoneName,
    |text: &str| match TimeZone::get(text) {
        Ok(zone) if !zone.is_unknown() => Ok(text.to_owned()),
        _ => Err(InvalidValue::new(text, "a time zone", "write it like Europe/Berlin or UTC")),
    }
);

impl ZoneName {
    fn to_time_zone(&self) -> TimeZone {
        TimeZone::get(&self.0).expect("the zone name was validated during parsing")
    }
}

/// An artifact that is excluded from promotion in all environments.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub artifact: Artifact,
    pub by: String,
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_freeze(from: &str, to: &str) -> FreezeSpec {
        let from = from.parse().unwrap();
        let to = to.parse().unwrap();
        let time_zone = "Europe/Berlin".parse().unwrap();
        FreezeSpec { selector: None, from, to, time_zone, reason: None }
    }

    #[test]
    fn windows_use_wall_clock_time() {
        // In Berlin, daylight saving time starts on 28 March 2027 and ends on 31 October.
        let cases = [
            ("Fri 18:00", "Mon 08:00", "2027-03-26T16:59:59Z", None),
            ("Fri 18:00", "Mon 08:00", "2027-03-26T17:00:00Z", Some("2027-03-29T06:00:00Z")),
            ("friday 18:00", "monday 08:00", "2027-03-29T06:00:00Z", None),
            ("Fri 18:00", "Mon 08:00", "2027-10-31T12:00:00Z", Some("2027-11-01T07:00:00Z")),
            ("22:00", "06:00", "2027-07-01T01:00:00Z", Some("2027-07-01T04:00:00Z")),
            ("22:00", "06:00", "2027-07-01T12:00:00Z", None),
            ("01:00", "02:30", "2027-03-28T00:10:00Z", Some("2027-03-28T01:30:00Z")),
            ("01:00", "02:30", "2027-10-31T00:45:00Z", Some("2027-10-31T01:30:00Z")),
            ("12-20 00:00", "01-04 08:00", "2028-01-02T00:00:00Z", Some("2028-01-04T07:00:00Z")),
            ("12-20 00:00", "01-04 08:00", "2028-06-01T00:00:00Z", None),
            (
                "2027-05-01 00:00",
                "2027-05-02 00:00",
                "2027-05-01T12:00:00Z",
                Some("2027-05-01T22:00:00Z"),
            ),
            ("2027-05-01 00:00", "2027-05-02 00:00", "2027-04-01T12:00:00Z", None),
            ("2027-05-01 00:00", "2027-05-02 00:00", "2028-05-01T12:00:00Z", None),
        ];
        for (from, to, now, expected_end) in cases {
            let spec = build_freeze(from, to);
            assert_eq!(spec.find_window_error(), None);
            assert_eq!(
                spec.get_active_window_end(now.parse().unwrap()),
                expected_end.map(|at| at.parse().unwrap()),
                "{from} at {now}"
            );
        }
    }

    #[test]
    fn rejects_invalid_windows() {
        for text in [
            "",
            "6pm",
            "25:00",
            "Fri",
            "Fry 18:00",
            "02-29 00:00",
            "2027-02-30 00:00",
            "0 18 * * 5",
        ] {
            assert!(text.parse::<WallClockTime>().is_err(), "{text}");
        }
        for (from, to) in
            [("Fri 18:00", "08:00"), ("18:00", "18:00"), ("2027-05-02 00:00", "2027-05-01 00:00")]
        {
            assert!(build_freeze(from, to).find_window_error().is_some(), "{from} to {to}");
        }
        assert!("CEST+2".parse::<ZoneName>().is_err());
    }
}
