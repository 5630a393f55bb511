//! How long to wait for a job's returns: for its time-out, and then while any minion says that it is still at work.
//!
//! A wait starts by *listening* for returns until the time-out. Then it *asks* the silent minions with
//! `saltutil.find_job`, and listens for `gather_job_timeout`. If any says that it is at work, it asks again. If none
//! does, it gives up, once each minion that was at work before has had a whole time-out since. It is *complete* as soon
//! as all have returned. Before it asks or gives up, the caller looks in the job cache (`stored_returns`). The
//! daemon's notice that returns are on their way (`events::enquiries`) counts as a minion that is at work. Syndics add
//! minions as it goes (`below`).
//!
//! In Salt 3007: `salt.client.LocalClient.get_iter_returns`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::below::{Below, News};
use crate::events::NOTICE;
use crate::model::{Fields, Packed};
use crate::wire::event::Event;

/// Salt's words, which scripts match.
pub const LOOK_UP: &str = "The minions may not have all finished running and any remaining minions will return upon \
    completion. To look up the return data for this job later, run the following command:\n\nsalt-run jobs.lookup_jid";

/// The wait for one job's returns. The caller feeds it events and the time, and it says what to do next.
pub struct Gathering {
    jid: String,
    waiting: BTreeSet<String>,
    /// Listed names without a key, which a minion may answer to all the same.
    missing: BTreeSet<String>,
    /// The latest `saltutil.find_job`.
    enquiry: Option<String>,
    any_at_work: bool,
    deadline: Instant,
    timeout: Duration,
    /// When each minion last said that it was at work.
    heard: BTreeMap<String, Instant>,
    /// A minion sends its return again if it is not acknowledged in time.
    returned: BTreeSet<String>,
    /// The minions whose stored return has been tried.
    tried: BTreeSet<String>,
    /// Those whose stored answer to the latest enquiry has been tried.
    answered: BTreeSet<String>,
    /// The job and the minion of each return that is yet to be read from the job cache, with the next at the end.
    stored: Vec<(String, String)>,
    below: Option<Below>,
    /// The minions that lower masters have sent the job to. One may have its syndic's id.
    named_below: BTreeSet<String>,
    /// The first by a lower master.
    refusal: Option<String>,
    /// The job has been sent to other minions before, whose returns are none of this wait's business.
    is_part: bool,
}

impl Gathering {
    pub fn new(jid: String, minions: Vec<String>, missing: Vec<String>, now: Instant, timeout: Duration) -> Self {
        Gathering {
            jid,
            waiting: minions.into_iter().collect(),
            missing: missing.into_iter().collect(),
            enquiry: None,
            any_at_work: true,
            deadline: now + timeout,
            timeout,
            heard: BTreeMap::new(),
            returned: BTreeSet::new(),
            tried: BTreeSet::new(),
            answered: BTreeSet::new(),
            stored: Vec::new(),
            below: None,
            named_below: BTreeSet::new(),
            refusal: None,
            is_part: false,
        }
    }

    pub fn for_part_of_job(self) -> Self {
        Gathering { is_part: true, ..self }
    }

    pub fn with_syndics(self, below: Option<Below>) -> Self {
        Gathering { below, ..self }
    }

    pub fn has_syndics(&self) -> bool {
        self.below.is_some()
    }

    /// Minions below a syndic that have been sent the job.
    pub fn expect<'i>(&mut self, ids: impl Iterator<Item = &'i str>) {
        for id in ids.filter(|id| !self.returned.contains(*id)) {
            self.missing.remove(id);
            // It has not been asked yet.
            self.any_at_work |= self.waiting.insert(id.to_owned());
        }
    }

    pub fn take_named_below(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.named_below)
    }

    pub fn take_refusal(&mut self) -> Option<String> {
        self.refusal.take()
    }

    pub fn jid(&self) -> &str {
        &self.jid
    }

    pub fn is_complete(&self) -> bool {
        let may_grow = self.below.is_some_and(|below| !below.is_listed || !self.missing.is_empty());
        self.waiting.is_empty() && self.stored.is_empty() && !may_grow
    }

    /// With syndics: when the wait ends, if all that are known have answered.
    fn end_of_syndic_wait(&self) -> Option<Instant> {
        let has_answer = !self.returned.is_empty() || self.refusal.is_some();
        Some(self.below.filter(|_| self.waiting.is_empty() && has_answer)?.until)
    }

    pub fn deadline(&self) -> Instant {
        if let Some(end) = self.end_of_syndic_wait() {
            return end;
        }
        if self.any_at_work {
            return self.deadline;
        }
        // One that was at work has the whole time-out again, even if it misses the next enquiry.
        self.heard.values().map(|&heard| heard + self.timeout).fold(self.deadline, Instant::max)
    }

    /// At the deadline: the minions to send `saltutil.find_job`, or `None` if it is time to give up. There are none while
    /// no syndic has named any.
    pub fn worth_asking(&self) -> Option<Vec<&String>> {
        (self.any_at_work && self.end_of_syndic_wait().is_none()).then(|| self.waiting.iter().collect())
    }

    pub fn silent(self) -> Vec<String> {
        self.waiting.into_iter().chain(self.missing).collect()
    }

    /// `enquiry` is `None` if none of the minions has a key any more.
    pub fn asked(&mut self, enquiry: Option<String>, now: Instant, time_limit: Duration) {
        self.deadline = match self.below {
            Some(below) => now + time_limit + below.delay,
            None if enquiry.is_some() => now + time_limit,
            None => now,
        };
        (self.enquiry, self.any_at_work) = (enquiry, false);
        self.answered.clear();
    }

    /// This job, and the enquiry if nobody seems to have answered it.
    pub fn jobs_to_look_up(&self) -> Vec<String> {
        [self.jid.clone()].into_iter().chain(self.enquiry.clone().filter(|_| !self.any_at_work)).collect()
    }

    /// The job cache has the returns of these minions for one of [`Gathering::jobs_to_look_up`].
    pub fn note_stored(&mut self, jid: &str, ids: Vec<String>) {
        self.stored.retain(|(other, _)| other != jid);
        let is_new = |id: &String| match jid == self.jid {
            true if self.is_part && !self.waiting.contains(id) => false,
            true => !self.returned.contains(id) && !self.tried.contains(id),
            false => self.waiting.contains(id) && !self.answered.contains(id),
        };
        let new: Vec<_> = ids.into_iter().rev().filter(is_new).map(|id| (jid.to_owned(), id)).collect();
        self.stored.extend(new);
    }

    pub fn has_stored(&self) -> bool {
        !self.stored.is_empty()
    }

    /// A job and a minion, of which each pair is given once.
    pub fn next_stored(&mut self) -> Option<(String, String)> {
        let (jid, id) = self.stored.pop()?;
        let tried = if jid == self.jid { &mut self.tried } else { &mut self.answered };
        tried.insert(id.clone());
        Some((jid, id))
    }

    /// The minion and its return, if the event is that minion's first for this job.
    pub fn take<'e>(&mut self, event: &'e Event, now: Instant) -> Option<(&'e str, Fields<'e>)> {
        let notice =
            str::from_utf8(event.tag()).ok()?.strip_prefix("salt/job/").and_then(|rest| rest.strip_suffix(NOTICE));
        self.any_at_work |= notice.is_some() && notice == self.enquiry.as_deref();
        match self.below.and_then(|_| News::of(event, &self.jid)) {
            Some(News::Minions(ids)) => {
                self.named_below.extend(ids.iter().map(|id| id.to_string()));
                self.expect(ids.into_iter());
            }
            Some(News::Refusal(refusal)) => _ = self.refusal.get_or_insert(refusal),
            None => {}
        }
        let (jid, id) = return_tag(event)?;
        if jid == self.jid && !self.returned.contains(id) {
            let data = event.data().ok()?;
            self.returned.insert(id.to_owned());
            self.waiting.remove(id);
            self.missing.remove(id);
            self.heard.remove(id);
            return Some((id, data));
        }
        if self.enquiry.as_deref() == Some(jid) && self.waiting.contains(id) {
            let found = event.data().ok()?.get("return");
            if found.is_some_and(|job: Packed<'_>| job.is_map() && job.is_truthy()) {
                self.any_at_work = true;
                self.heard.insert(id.to_owned(), now);
            }
        }
        None
    }
}

/// The job and the minion, if the event is a return.
pub fn return_tag(event: &Event) -> Option<(&str, &str)> {
    str::from_utf8(event.tag()).ok()?.strip_prefix("salt/job/")?.split_once("/ret/")
}

pub fn no_response(jid: &str) -> String {
    format!("Minion did not return. [No response]\n{LOOK_UP} {jid}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pack::Map;

    fn returned(jid: &str, id: &str, result: Map) -> Event {
        Event::new(&format!("salt/job/{jid}/ret/{id}"), Map::new().with("return", result), usize::MAX).unwrap()
    }

    #[test]
    fn waiting_goes_on_only_while_a_minion_reports_the_job_running() {
        let start = Instant::now();
        let ten = Duration::from_secs(10);
        let mut gathering = Gathering::new("1".into(), vec!["a".into(), "b".into()], vec!["typo".into()], start, ten);
        assert_eq!(gathering.take(&returned("1", "a", Map::new()), start).map(|(id, _)| id), Some("a"));
        assert_eq!(gathering.worth_asking().unwrap(), ["b"]);

        gathering.asked(Some("2".into()), start + ten, ten);
        assert!(gathering.take(&returned("2", "b", Map::new().with("jid", "1")), start + ten).is_none());
        assert_eq!((gathering.deadline(), gathering.worth_asking().is_some()), (start + 2 * ten, true));

        gathering.asked(Some("3".into()), start + 2 * ten, ten);
        gathering.take(&returned("3", "b", Map::new()), start + 2 * ten);
        assert_eq!((gathering.worth_asking(), gathering.is_complete()), (None, false));
        assert_eq!(gathering.silent(), ["b", "typo"]);
    }

    #[test]
    fn with_syndics_the_wait_lasts_for_syndic_wait_and_for_the_minions_that_they_name() {
        let start = Instant::now();
        let [two, ten] = [2, 10].map(Duration::from_secs);
        let gathering = |is_listed| {
            let below = Below { delay: two, until: start + two, is_listed };
            Gathering::new("1".into(), vec!["a".into()], vec![], start, ten).with_syndics(Some(below))
        };
        let [mut by_glob, mut by_list] = [false, true].map(gathering);
        by_glob.take(&returned("1", "a", Map::new()), start);
        by_list.take(&returned("1", "a", Map::new()), start);
        assert_eq!((by_list.is_complete(), by_glob.is_complete()), (true, false));
        assert_eq!((by_glob.deadline(), by_glob.worth_asking()), (start + two, None));

        let named = Event::new("syndic/east/syndic/far/1", Map::new().with("minions", &["a", "b"][..]), usize::MAX);
        by_glob.take(&named.unwrap(), start);
        assert_eq!(by_glob.deadline(), start + ten);
        assert_eq!(by_glob.worth_asking().unwrap(), ["b"]);
    }

    #[test]
    fn a_return_counts_once_whether_it_is_heard_or_found_in_the_job_cache() {
        let now = Instant::now();
        let ids = || ["a", "b", "c"].map(String::from).to_vec();
        let mut gathering = Gathering::new("1".into(), ids(), vec![], now, Duration::ZERO);
        assert!(gathering.take(&returned("1", "b", Map::new()), now).is_some());
        assert!(gathering.take(&returned("1", "b", Map::new()), now).is_none());
        gathering.note_stored("1", ids());
        let stored: Vec<_> = std::iter::from_fn(|| gathering.next_stored()).map(|(_, id)| id).collect();
        assert_eq!(stored, ["a", "c"]);
        // One that could not be read is not tried for ever.
        gathering.note_stored("1", ids());
        assert!(!gathering.has_stored());
    }

    #[test]
    fn a_minion_that_was_at_work_has_the_whole_time_out_again() {
        let start = Instant::now();
        let ten = Duration::from_secs(10);
        let timeout = Duration::from_secs(300);
        let mut gathering = Gathering::new("1".into(), vec!["busy".into(), "dead".into()], vec![], start, timeout);
        let asked = start + timeout;
        gathering.asked(Some("2".into()), asked, ten);
        gathering.take(&returned("2", "busy", Map::new().with("jid", "1")), asked);
        gathering.asked(Some("3".into()), asked + ten, ten);
        assert_eq!(gathering.deadline(), asked + timeout);

        gathering.take(&returned("1", "busy", Map::new()), asked + 3 * ten);
        assert_eq!(gathering.deadline(), asked + 2 * ten);
    }
}
