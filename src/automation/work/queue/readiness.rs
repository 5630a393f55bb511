//! Finds out which of the minions that wait for a queued job can take it now.
//!
//! Subscribers have no names, so a new connection only says that it is worth asking all who wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::super::assignment::Assignment;
use super::{ask, sending_time};
use crate::jobs::running::needs_idle_minion;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::target::Kind;

/// The seconds from each ping to the next, from a new connection on. A minion that has just connected may not answer yet.
const PING_PAUSES: [u64; 6] = [2, 3, 5, 10, 40, 300];
/// The same for asking those again that run other states. Each answer takes room in the job cache.
const BUSY_PAUSES: [u64; 5] = [5, 10, 20, 40, 60];
/// Between two pings for only some of those who wait.
const SHORT_PAUSE: Duration = Duration::from_millis(500);
/// An older answer does not show that the minion is there now.
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// The questions that one job has out, and when the next are due.
#[derive(Default)]
pub struct Readiness {
    /// The waiting minions that have no earlier queued job.
    first_in_line: BTreeSet<String>,
    /// Those of them that need not wait for the next ping of all.
    out_of_turn: BTreeSet<String>,
    /// Those that were running other states, and since when the first of them has not been asked.
    busy: Option<(BTreeSet<String>, Instant)>,
    /// Each with its job id and when it was sent.
    asked: Vec<(Question, String, Instant)>,
    last_ping_of_all: Option<Instant>,
    last_ping: Option<Instant>,
    /// How many pings of all have been sent since the last reason for one.
    pings_sent: usize,
    /// How often the busy have been asked again since then.
    busy_rounds: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Question {
    IsThere,
    /// For a state job, which a minion would decline while it runs another.
    IsIdle,
    /// Where the target is not by id, the minion matches it as it would for the job itself.
    Matches,
}

/// A minion's last word.
pub enum Answer {
    Ready,
    Unmatched,
    Failure(String),
}

impl Readiness {
    pub fn line_up(&mut self, first_in_line: BTreeSet<String>) {
        let newcomers = &first_in_line - &self.first_in_line;
        if !newcomers.is_empty() {
            self.hurry();
        }
        self.out_of_turn.extend(newcomers);
        self.first_in_line = first_in_line;
    }

    /// Starts the pauses between pings anew.
    pub fn hurry(&mut self) {
        (self.pings_sent, self.busy_rounds) = (0, 0);
    }

    pub fn job_ids(&self) -> impl Iterator<Item = &String> {
        self.asked.iter().map(|(_, jid, _)| jid)
    }

    pub fn is_ping_due(&mut self, master: &Master) -> bool {
        let overdue = self.busy.take_if(|(_, since)| since.elapsed() >= pause_in(&BUSY_PAUSES, self.busy_rounds));
        self.busy_rounds += usize::from(overdue.is_some());
        self.out_of_turn.extend(overdue.into_iter().flat_map(|(minions, _)| minions));
        self.out_of_turn.retain(|id| self.first_in_line.contains(id));
        self.is_due_for_all(master) || is_due(master, &self.out_of_turn, self.last_ping, SHORT_PAUSE)
    }

    fn is_due_for_all(&self, master: &Master) -> bool {
        let pause = pause_in(&PING_PAUSES, self.pings_sent.saturating_sub(1));
        is_due(master, &self.first_in_line, self.last_ping_of_all, pause)
    }

    pub fn ping(&mut self, job: &Assignment<'_>) -> Result<(), String> {
        let mut minions = std::mem::take(&mut self.out_of_turn);
        self.last_ping = Some(Instant::now());
        if self.is_due_for_all(job.master) {
            (self.last_ping_of_all, self.pings_sent) = (self.last_ping, self.pings_sent + 1);
            minions = self.first_in_line.clone();
        }
        let question = match () {
            () if needs_idle_minion(&job.load) => Question::IsIdle,
            () if job.target()?.kind().is_by_id() => Question::IsThere,
            () => Question::Matches,
        };
        self.ask(job, question, &Vec::from_iter(minions))
    }

    /// Those that have answered all questions, and so leave the line.
    pub fn take_answers(&mut self, job: &Assignment<'_>) -> Result<BTreeMap<String, Answer>, String> {
        self.asked.retain(|(.., sent)| sent.elapsed() < ANSWER_TIME);
        let (mut answers, mut idle) = (BTreeMap::new(), BTreeSet::new());
        for (question, jid, _) in &self.asked {
            let heard = job.master.jobs.watch.take(jid).into_iter();
            for (id, heard) in heard.filter(|(id, _)| self.first_in_line.contains(id)) {
                match (question, heard.failure) {
                    (Question::IsIdle, _) if heard.has_state_job => {
                        self.busy.get_or_insert_with(|| (BTreeSet::new(), Instant::now())).0.insert(id);
                    }
                    (Question::IsIdle, _) => _ = idle.insert(id),
                    (_, Some(failure)) => _ = answers.insert(id, Answer::Failure(failure)),
                    (_, None) => {
                        _ = answers.insert(id, if heard.is_truthy { Answer::Ready } else { Answer::Unmatched })
                    }
                }
            }
        }
        idle.retain(|id| !answers.contains_key(id));
        if idle.is_empty() || job.target()?.kind().is_by_id() {
            answers.extend(idle.into_iter().map(|id| (id, Answer::Ready)));
        } else {
            self.ask(job, Question::Matches, &Vec::from_iter(idle))?;
        }
        answers.keys().for_each(|id| _ = self.first_in_line.remove(id));
        Ok(answers)
    }

    fn ask(&mut self, job: &Assignment<'_>, question: Question, minions: &[String]) -> Result<(), String> {
        let load = match question {
            Question::IsThere => job.ping(minions)?,
            Question::IsIdle => job.master.jobs.question_of_running(minions),
            Question::Matches => question_of_match(job, minions)?,
        };
        self.asked.push((question, ask(job.master, &load)?, Instant::now()));
        Ok(())
    }
}

/// The last one repeats.
fn pause_in(seconds: &[u64], round: usize) -> Duration {
    Duration::from_secs(seconds[round.min(seconds.len() - 1)])
}

fn is_due(master: &Master, minions: &BTreeSet<String>, last: Option<Instant>, pause: Duration) -> bool {
    let is_long_enough = |since| since >= pause && since >= sending_time(master, minions);
    !minions.is_empty() && last.is_none_or(|last| is_long_enough(last.elapsed()))
}

fn question_of_match(job: &Assignment<'_>, minions: &[String]) -> Result<Vec<u8>, String> {
    let target = job.target()?;
    let delimiter = job.load.get("kwargs").and_then(|options| options.get("delimiter")?.str()).unwrap_or(":");
    let delimiter = matches!(target.kind(), Kind::Grain(_) | Kind::Pillar(_)).then_some(delimiter);
    // As a keyword in a map, so that the minion does not take `a:b=c` for one.
    let arguments = Map::new().with("__kwarg__", true).with("tgt", target.expression());
    job.enquiry(minions, &format!("match.{}", target.type_name()), &[arguments.with_some("delimiter", delimiter)][..])
}
