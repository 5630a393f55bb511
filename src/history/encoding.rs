//! The blobs of a run. At 750 states an hour from 2,000 minions, a month fits 2 GB only with about a byte for each state.

use std::sync::LazyLock;

use super::summary::Outcome;

/// Whole milliseconds below this are their own code.
const EXACT: u16 = 32;
/// The codes below this take one byte and reach a second, in steps of under 2%. The others take two, and reach a day.
const SHORT: u16 = 224;
const LONG_CODES: f64 = ((256 - SHORT) * 256 - 1) as f64;
/// The logarithm of the ratio of one code's duration to the last's, for short codes and for long ones.
static STEPS: LazyLock<[f64; 2]> =
    LazyLock::new(|| [(1000.0 / f64::from(EXACT)).ln() / f64::from(SHORT - EXACT), 86_400_f64.ln() / LONG_CODES]);
const OUTCOMES: [Outcome; 4] = [Outcome::Changed, Outcome::Pending, Outcome::Failed, Outcome::Blocked];

/// A state that did not just succeed without a change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Notable {
    /// In the run's layout.
    pub place: u32,
    pub outcome: Outcome,
    /// The id of its comment, or 0 if it did not fail.
    pub comment: i64,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Outcome::Failed | Outcome::Blocked)
    }
}

pub fn push_duration(out: &mut Vec<u8>, milliseconds: f64) {
    if milliseconds.is_nan() || milliseconds < f64::from(EXACT) {
        return out.push((milliseconds + 0.5) as u8);
    }
    match EXACT.saturating_add(((milliseconds / f64::from(EXACT)).ln() / STEPS[0] + 0.5) as u16) {
        code @ ..SHORT => out.push(code as u8),
        _ => {
            let code = ((milliseconds / 1000.0).ln() / STEPS[1] + 0.5).min(LONG_CODES) as u16;
            out.extend((code + (SHORT << 8)).to_be_bytes());
        }
    }
}

/// Codes that sort as their durations do.
pub fn durations(mut blob: &[u8]) -> impl Iterator<Item = u16> {
    std::iter::from_fn(move || match u16::from(*blob.split_off_first()?) {
        short @ ..SHORT => Some(short),
        high => Some(high << 8 | u16::from(*blob.split_off_first()?)),
    })
}

/// To three digits.
pub fn milliseconds(code: u16) -> u64 {
    let exact = match code {
        ..EXACT => f64::from(code),
        EXACT..SHORT => f64::from(EXACT) * (f64::from(code - EXACT) * STEPS[0]).exp(),
        _ => 1000.0 * (f64::from(code - (SHORT << 8)) * STEPS[1]).exp(),
    };
    let unit = 10_f64.powf((exact.log10().floor() - 2.0).max(0.0));
    ((exact / unit).round() * unit) as u64
}

/// They must be in the order of their places.
pub fn pack_notable(all: &[Notable]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut last = 0;
    for Notable { place, outcome, comment } in all {
        push_number(&mut out, u64::from(place - std::mem::replace(&mut last, *place)) << 2 | *outcome as u64);
        if outcome.is_failure() {
            push_number(&mut out, comment.cast_unsigned());
        }
    }
    out
}

pub fn notable(mut blob: &[u8]) -> impl Iterator<Item = Notable> {
    let mut place = 0_u32;
    std::iter::from_fn(move || {
        let number = take_number(&mut blob)?;
        let outcome = OUTCOMES[number as usize % OUTCOMES.len()];
        place = place.wrapping_add((number >> 2) as u32);
        let comment = if outcome.is_failure() { take_number(&mut blob)?.cast_signed() } else { 0 };
        Some(Notable { place, outcome, comment })
    })
}

/// Each as its difference from the last, which is mostly 1.
pub fn pack_layout(states: &[i64]) -> Vec<u8> {
    let mut out = Vec::new();
    for (last, state) in [&0].into_iter().chain(states).zip(states) {
        let step = state - last;
        push_number(&mut out, ((step << 1) ^ (step >> 63)).cast_unsigned());
    }
    out
}

pub fn layout(mut blob: &[u8]) -> Vec<i64> {
    let mut state = 0_i64;
    let steps = std::iter::from_fn(|| take_number(&mut blob));
    let states = steps.map(|step| {
        state = state.wrapping_add((step >> 1).cast_signed() ^ -(step & 1).cast_signed());
        state
    });
    states.collect()
}

/// Seven bits to a byte, the lowest first.
fn push_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

fn take_number(blob: &mut &[u8]) -> Option<u64> {
    let bytes = blob.split_off(..=blob.iter().position(|byte| *byte < 0x80)?)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_comes_back_within_a_hundredth_and_takes_one_byte_below_a_second() {
        let given = Vec::from_iter((0..1800).map(|step| 1.01_f64.powi(step)));
        let mut blob = Vec::new();
        given.iter().for_each(|&duration| push_duration(&mut blob, duration));
        let codes = Vec::from_iter(durations(&blob));
        assert!(codes.is_sorted() && codes.len() == given.len());
        for (duration, code) in given.iter().zip(codes) {
            assert!((milliseconds(code) as f64 - duration).abs() <= 0.5 + duration / 100.0, "{duration}");
            assert!(*duration > 990.0 || code < SHORT);
        }
    }

    #[test]
    fn layouts_and_outcomes_come_back_as_they_were() {
        let states = [7, 8, 9, 3, 3, 1 << 40, 1];
        assert_eq!(layout(&pack_layout(&states)), states);
        let all = [(0, Outcome::Changed, 0), (300, Outcome::Failed, 1 << 20), (301, Outcome::Pending, 0)];
        let all = all.map(|(place, outcome, comment)| Notable { place, outcome, comment });
        assert_eq!(Vec::from_iter(notable(&pack_notable(&all))), all);
    }
}
