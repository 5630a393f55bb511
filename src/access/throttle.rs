//! Slowing down whoever guesses passwords. Failures count against the user, the address, and the two together.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::util::metrics::LIMIT_HITS;

/// Failures are forgotten after this long without another.
const MEMORY: Duration = Duration::from_secs(900);
/// It doubles with each further failure.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The failures that cost nothing, and the longest pause.
const PAIR: (u32, Duration) = (3, Duration::from_secs(8));
/// Many honest users may share an address, and anyone can name a user.
const EITHER: (u32, Duration) = (20, Duration::from_secs(2));

/// Recent failed logins, from which it says how long the next attempt must wait.
#[derive(Default)]
pub(super) struct Throttle {
    hasher: RandomState,
    /// The least recently used comes first.
    records: Mutex<LinkedHashMap<u64, Record>>,
}

#[derive(Clone, Copy)]
struct Record {
    failures: u32,
    last_attempt: Instant,
    has_succeeded: bool,
}

/// The keys of the pair, the user and the address.
pub(super) struct Attempt([u64; 3]);

impl Throttle {
    /// The error is how long to wait before asking again.
    pub fn admit(&self, user: &str, from: IpAddr, now: Instant) -> Result<Attempt, Duration> {
        // Directories take many spellings of a name, and one machine has a whole /64.
        let user = super::spelling::folded(user);
        let from = match from.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        let subjects = [(Some(&user), Some(from)), (Some(&user), None), (None, Some(from))];
        let keys = subjects.map(|subject| self.hasher.hash_one(subject));
        let mut records = self.records.lock();
        // Others' guesses do not keep a user out where they have logged in before.
        let is_familiar = records.get(&keys[0]).is_some_and(|pair| pair.has_succeeded && pair.failures <= PAIR.0);
        let binding = &keys[..if is_familiar { 1 } else { 3 }];
        let waits = binding.iter().zip([PAIR, EITHER, EITHER]);
        let wait = waits.filter_map(|(key, terms)| Some(records.get(key)?.wait(terms, now))).max().unwrap_or_default();
        if !wait.is_zero() {
            return Err(wait);
        }
        // At once, so that attempts made side by side take turns too.
        for key in binding {
            if let Some(record) = records.get_mut(key) {
                *record = record.at(now);
            }
        }
        Ok(Attempt(keys))
    }

    pub fn conclude(&self, Attempt(keys): Attempt, has_succeeded: bool, now: Instant, limit: usize) {
        let mut records = self.records.lock();
        let fresh = Record { failures: 0, last_attempt: now, has_succeeded };
        if has_succeeded {
            records.insert(keys[0], fresh);
        } else {
            for key in keys {
                let record = records.get(&key).map_or(fresh, |record| record.at(now));
                records.insert(key, Record { failures: record.failures.saturating_add(1), ..record });
            }
        }
        while records.len() > limit {
            records.pop_front();
            LIMIT_HITS.count("login_records");
        }
    }
}

impl Record {
    fn at(self, now: Instant) -> Record {
        let is_recent = now.saturating_duration_since(self.last_attempt) < MEMORY;
        Record { failures: if is_recent { self.failures } else { 0 }, last_attempt: now, ..self }
    }

    fn wait(&self, (free, longest): (u32, Duration), now: Instant) -> Duration {
        let pause = self.failures.checked_sub(free).map(|excess| (FIRST_PAUSE * (1 << excess.min(8))).min(longest));
        pause.map_or(Duration::ZERO, |pause| (self.last_attempt + pause).saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(throttle: &Throttle, user: &str, host: u8, is_right: bool, now: Instant) -> Result<(), Duration> {
        let attempt = throttle.admit(user, [10, 0, 0, host].into(), now)?;
        throttle.conclude(attempt, is_right, now, 100);
        Ok(())
    }

    #[test]
    fn pauses_double_and_are_forgotten() {
        let throttle = Throttle::default();
        let mut now = Instant::now();
        let mut pauses = Vec::new();
        while pauses.len() < 6 {
            if let Err(wait) = attempt(&throttle, "ann", 1, false, now) {
                pauses.push(wait.as_millis());
                now += wait;
            }
        }
        assert_eq!(pauses, [500, 1000, 2000, 4000, 8000, 8000]);
        assert_eq!(attempt(&throttle, "bob", 1, true, now), Ok(()));
        assert_eq!([0, 1].map(|_| attempt(&throttle, "ANN", 1, false, now + MEMORY)), [Ok(()); 2]);
    }

    #[test]
    fn spreading_over_users_or_addresses_is_slowed_but_spares_a_familiar_pair() {
        let throttle = Throttle::default();
        let now = Instant::now();
        assert_eq!(attempt(&throttle, "ann", 1, true, now), Ok(()));
        assert_eq!((100..200).filter(|host| attempt(&throttle, "ann", *host, false, now).is_ok()).count(), 20);
        assert_eq!((0..99).filter(|user| attempt(&throttle, &user.to_string(), 1, false, now).is_ok()).count(), 20);
        assert_eq!(attempt(&throttle, "ann", 1, true, now), Ok(()));
    }

    #[test]
    fn memory_is_bounded() {
        let throttle = Throttle::default();
        let now = Instant::now();
        (0..=255).for_each(|host| attempt(&throttle, &host.to_string(), host, false, now).unwrap());
        assert_eq!(throttle.records.lock().len(), 100);
    }
}
