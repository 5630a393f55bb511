//! Keeps Salt's own client waiting while the returns that it waits for are in its backlog.
//!
//! After its time-out, `salt.client.LocalClient.get_iter_returns` publishes `saltutil.find_job`: an *enquiry*. Unless it
//! soon reads that some minion is at work, it gives up on all whose returns it has not read yet. It takes any event under
//! the enquiry's job id for such an answer, if that has an `id` and a `return`. So a listener that is behind on the job
//! gets a *notice* of that shape, ahead of its backlog. Its tag is not that of a return, so nobody takes it for one.
//!
//! In a cluster, returns may also be on their way from another node. All listeners then get the notice, ours too.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;

use super::stamped;
use crate::model::pack::Map;
use crate::model::{Jid, Packed};
use crate::wire::event::Event;

/// The end of a notice's tag.
pub const NOTICE: &str = "/backlog";

const MOST_JOBS: usize = 100_000;
const MOST_ENQUIRIES: usize = 1024;
/// Far longer than any `gather_job_timeout`.
const ENQUIRY_LIFE: Duration = Duration::from_secs(600);

/// A minion that has ended its job has sent the return within this time of its last sign of life.
const RETURN_TIME: Duration = Duration::from_secs(30);
/// A node whose returns take longer than this to arrive is not merely slow.
const MOST_DELAY: Duration = Duration::from_secs(3600);

/// What the events in the backlog say of jobs and of the enquiries about them.
#[derive(Default)]
pub struct Enquiries {
    /// For each job, the number of its last return or sign of life. The oldest come first.
    last_news: LinkedHashMap<Jid, u64>,
    recent: VecDeque<Enquiry>,
}

/// The enquiries for which one listener has had its notice.
#[derive(Default)]
pub struct Noticed(HashSet<Jid>);

struct Enquiry {
    jid: Jid,
    about: Jid,
    /// Any of those that were asked.
    minion: String,
    time: Instant,
    /// The last return or sign of life for that job, or else the first enquiry about it.
    last_news: Instant,
    /// All listeners have had its notice.
    is_announced: bool,
}

impl Enquiries {
    /// `number` is the event's in the backlog, where none is older than `oldest`.
    pub fn note(&mut self, event: &Event, number: u64, oldest: u64) -> Option<()> {
        let (jid, stage) = str::from_utf8(event.tag()).ok()?.strip_prefix("salt/job/")?.split_once('/')?;
        let jid = Jid::new(jid).ok()?;
        if stage == "new" {
            return self.note_publication(jid, event);
        }
        stage.strip_prefix("ret/")?;
        let job = match self.recent.iter().rfind(|enquiry| enquiry.jid == jid) {
            Some(enquiry) if event.data().ok()?.flag("return") => enquiry.about.clone(),
            _ => jid,
        };
        for enquiry in self.recent.iter_mut().filter(|enquiry| enquiry.about == job) {
            enquiry.last_news = Instant::now();
        }
        self.last_news.insert(job, number);
        while self.last_news.len() > MOST_JOBS || self.last_news.front().is_some_and(|(_, last)| *last < oldest) {
            self.last_news.pop_front();
        }
        Some(())
    }

    /// The notices that are due to a listener whose next event has the number `place`.
    pub fn notices(&self, place: u64, noticed: &mut Noticed) -> Vec<Event> {
        let is_behind_on = |job| self.last_news.get(job).is_some_and(|last| *last >= place);
        let open: Vec<_> = self.recent.iter().filter(|enquiry| is_behind_on(&enquiry.about)).collect();
        let due = open.iter().filter(|enquiry| !noticed.0.contains(&enquiry.jid));
        let notices = due.filter_map(|enquiry| enquiry.notice()).collect();
        noticed.0 = open.iter().map(|enquiry| enquiry.jid.clone()).collect();
        notices
    }

    /// The notices for all listeners, if the returns that other nodes took `delay` ago have not arrived yet.
    pub fn notices_of_delay(&mut self, delay: Duration) -> Vec<Event> {
        let may_be_held_up = |enquiry: &&mut Enquiry| {
            let silence = enquiry.last_news.elapsed();
            !enquiry.is_announced && silence < delay + RETURN_TIME && silence < MOST_DELAY
        };
        let due = self.recent.iter_mut().filter(may_be_held_up);
        due.filter_map(|enquiry| {
            enquiry.is_announced = true;
            enquiry.notice()
        })
        .collect()
    }

    fn note_publication(&mut self, jid: Jid, event: &Event) -> Option<()> {
        let job = event.data().ok().filter(|job| job.str("fun") == Some("saltutil.find_job"))?;
        let first = |name| job.get(name)?.items().next().and_then(Packed::str);
        let about = Jid::new(first("arg")?).ok()?;
        let time = Instant::now();
        let last_news = self.recent.iter().rfind(|earlier| earlier.about == about).map_or(time, |it| it.last_news);
        // The minions below a syndic have no key here.
        let minion = first("minions").or_else(|| first("missing"))?.into();
        let enquiry = Enquiry { jid, about, minion, time, last_news, is_announced: false };
        self.recent.retain(|earlier| earlier.time.elapsed() < ENQUIRY_LIFE);
        if self.recent.len() == MOST_ENQUIRIES {
            self.recent.pop_front();
        }
        self.recent.push_back(enquiry);
        Some(())
    }
}

impl Enquiry {
    fn notice(&self) -> Option<Event> {
        let data = Map::new().with("id", &self.minion).with("return", Map::new().with("jid", &self.about));
        stamped(&format!("salt/job/{}{NOTICE}", self.jid), data, usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_gets_one_notice_for_each_enquiry_and_only_while_it_is_behind_on_the_job() {
        let [job, enquiry] = ["20260101120000000001", "20260101120000000002"];
        let event = |tag: String, data| Event::new(&tag, data, usize::MAX).unwrap();
        let asking = Map::new().with("fun", "saltutil.find_job").with("arg", &[job][..]).with("minions", &["a"][..]);
        let mut enquiries = Enquiries::default();
        enquiries.note(&event(format!("salt/job/{job}/ret/a"), Map::new()), 5, 0);
        enquiries.note(&event(format!("salt/job/{enquiry}/new"), asking), 6, 0);
        enquiries.note(&event(format!("salt/job/{enquiry}/ret/a"), Map::new().with("return", Map::new())), 7, 0);
        let mut noticed = Noticed::default();
        assert_eq!([6, 5, 5].map(|place| enquiries.notices(place, &mut noticed).len()), [0, 1, 0]);

        let at_work = Map::new().with("return", Map::new().with("jid", job));
        enquiries.note(&event(format!("salt/job/{enquiry}/ret/b"), at_work), 8, 0);
        assert_eq!(enquiries.notices(6, &mut Noticed::default()).len(), 1);
    }
}
