//! How many warnings of one kind get a line. Anyone who can reach a port can cause them, and one sender's flood must
//! not hide what another is refused.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, Instant};

use crate::exec::Owner;

pub const PERIOD: Duration = Duration::from_secs(10);
/// In each period, so many get a line whoever causes them.
const COMMON_LINES: usize = 200;
/// Past those, each sender gets a line for so many different warnings.
const LINES_PER_SENDER: usize = 20;
/// And that holds for so many lines in all.
const FURTHER_LINES: usize = 2000;

/// One kind of warning in one period.
pub struct Tally {
    pub since: Instant,
    lines: usize,
    /// Digests of each sender's further lines. `None` stands for the master's own work.
    further: HashMap<Option<Owner>, Vec<u64>>,
    left_out: u64,
    last_left_out: String,
}

impl Tally {
    pub fn new(since: Instant) -> Self {
        Tally { since, lines: 0, further: HashMap::new(), left_out: 0, last_left_out: String::new() }
    }

    /// Says whether the warning gets a line.
    pub fn admit(&mut self, sender: Option<Owner>, message: &str) -> bool {
        let is_admitted = self.lines < COMMON_LINES
            || self.lines < COMMON_LINES + FURTHER_LINES && self.admit_further(sender, digest(message));
        if is_admitted {
            self.lines += 1;
        } else {
            self.left_out += 1;
            message.clone_into(&mut self.last_left_out);
        }
        is_admitted
    }

    /// The line that ends the period, if any warning was left out.
    pub fn report(self) -> Option<String> {
        let Tally { left_out, last_left_out, .. } = self;
        (left_out > 0)
            .then(|| format!("{left_out} warnings of one kind were left out, and the last was: {last_left_out}"))
    }

    fn admit_further(&mut self, sender: Option<Owner>, digest: u64) -> bool {
        let shown = self.further.entry(sender).or_default();
        let is_admitted = shown.len() < LINES_PER_SENDER && !shown.contains(&digest);
        shown.extend(is_admitted.then_some(digest));
        is_admitted
    }
}

/// Leaves out port numbers, which differ with each connection.
fn digest(message: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    for part in message.split(':') {
        hasher.write(part.trim_start_matches(|c: char| c.is_ascii_digit()).as_bytes());
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u16) -> Option<Owner> {
        Some(Owner::Address([0, 0, 0, 0, 0, 0, 1, number].into()))
    }

    #[test]
    fn a_flood_hides_neither_another_sender_nor_another_warning_and_is_counted() {
        let mut tally = Tally::new(Instant::now());
        let shown = (0..1000).filter(|port| tally.admit(address(1), &format!("Refused ann from 10.0.0.1:{port}")));
        assert_eq!(shown.count(), 201);
        assert!(tally.admit(address(1), "Refused bob from 10.0.0.1:7"));
        assert_eq!((0..1000).filter(|name| tally.admit(address(1), &format!("Refused x{name}"))).count(), 18);
        assert!(tally.admit(address(2), "Refused x0"));
        assert_eq!(tally.report().unwrap(), "1781 warnings of one kind were left out, and the last was: Refused x999");
    }

    #[test]
    fn a_crowd_of_senders_has_a_limit_too() {
        let mut tally = Tally::new(Instant::now());
        assert_eq!((0..9000).filter(|number| tally.admit(address(*number), "Refused")).count(), 2200);
    }
}
