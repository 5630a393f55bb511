//! What is kept of one state run, read off its return in a single pass.

use crate::model::shape::Shape;
use crate::model::time::Time;
use crate::model::{Arena, Jid, MinionId, Packed};

use super::encoding::push_duration;

/// The functions of `state` that run states.
const FUNCTIONS: &str = "apply high highstate pkg run_request single sls sls_id template template_str test top";
/// Salt's words for a state that was not tried. The names of its requisites follow.
pub const BLOCKED: &str = "One or more requisite failed: ";
const MOST_COMMENT_BYTES: usize = 2048;
const MOST_NAME_BYTES: usize = 512;

/// One minion's run of one job.
pub struct Summary {
    pub minion: MinionId,
    pub jid: Jid,
    pub time: Time,
    pub is_test: bool,
    pub is_highstate: bool,
    /// The packed list of the commits that were served.
    pub commits: Vec<u8>,
    /// Each state's function, ID and SLS, with a zero byte after the first two and a line feed after the last. A run
    /// that did not compile has one state, of which all three are empty.
    pub(super) names: Vec<u8>,
    pub(super) durations: Vec<u8>,
    /// The states that did not just succeed without a change, by their places, with the comments of those that failed.
    pub(super) notable: Vec<(u32, Outcome, String)>,
    pub states: u32,
}

/// What became of a state, unless all was as it should be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Changed,
    /// A test run would change it.
    Pending,
    Failed,
    /// It failed because a requisite did.
    Blocked,
}

/// A job's function and arguments, if they run states.
#[derive(Clone, Copy)]
pub struct Call<'c> {
    function: &'c str,
    arguments: Packed<'c>,
    /// The job has other functions too, so its result is a map by function.
    is_compound: bool,
}

/// The fields of one state's result that matter here.
#[derive(Default)]
struct State<'s> {
    result: Option<Packed<'s>>,
    has_changes: bool,
    comment: Option<Packed<'s>>,
    milliseconds: f64,
    sls: &'s [u8],
    id: Option<&'s [u8]>,
}

impl<'c> Call<'c> {
    /// Of several functions, the first that runs states counts.
    pub fn of(function: Option<Packed<'c>>, arguments: Option<Packed<'c>>) -> Option<Self> {
        let (function, arguments) = (function?, arguments.unwrap_or(Packed::EMPTY_ARRAY));
        let call = |function: Packed<'c>, arguments, is_compound| {
            let name = function.str()?.strip_prefix("state.")?;
            FUNCTIONS.split(' ').any(|known| known == name).then_some(Call {
                function: function.str()?,
                arguments,
                is_compound,
            })
        };
        let each = arguments.items().chain(std::iter::repeat(Packed::EMPTY_ARRAY));
        call(function, arguments, false)
            .or_else(|| function.items().zip(each).find_map(|(name, own)| call(name, own, true)))
    }

    /// `None` if it does not say, and so leaves that to the minion's configuration.
    fn asks_for_test(&self) -> Option<bool> {
        let place = match self.function {
            "state.test" => return Some(true),
            "state.highstate" => Some(0),
            "state.sls" | "state.top" => Some(1),
            "state.single" | "state.sls_id" => Some(2),
            _ => None,
        };
        let given = place.and_then(|place| self.positional().nth(place)).filter(|it| it.raw() != Packed::NIL.raw());
        self.switch("mock").filter(|is_on| *is_on).or(self.switch("test")).or(given.map(Packed::is_truthy))
    }

    pub fn is_concurrent(&self) -> bool {
        self.switch("concurrent") == Some(true)
    }

    fn is_highstate(&self) -> bool {
        let has_mods = self.switch("mods") == Some(true) || self.positional().next().is_some();
        self.function == "state.highstate" || ["state.apply", "state.test"].contains(&self.function) && !has_mods
    }

    fn positional(&self) -> impl Iterator<Item = Packed<'c>> {
        self.arguments.items().filter(|it| !it.is_map() && it.str().is_none_or(|word| !word.contains('=')))
    }

    fn switch(&self, name: &str) -> Option<bool> {
        self.arguments.items().find_map(|argument| match argument.str().and_then(|word| word.split_once('=')) {
            Some((keyword, value)) => {
                (keyword == name).then(|| !["false", "none", "no", "0"].contains(&&*value.to_lowercase()))
            }
            None => argument.get(name).filter(|it| it.raw() != Packed::NIL.raw()).map(Packed::is_truthy),
        })
    }
}

impl Summary {
    /// `None` if the minion declined to run. It has the time of its job, and no commits.
    pub fn of(
        minion: &MinionId,
        jid: &Jid,
        call: Call<'_>,
        result: Packed<'_>,
        retcode: Option<Packed<'_>>,
    ) -> Option<Summary> {
        fn own<'p>(call: Call<'_>, value: Packed<'p>) -> Option<Packed<'p>> {
            if call.is_compound { value.get(call.function) } else { Some(value) }
        }
        let result = own(call, result)?;
        let now = Time::now();
        let mut summary = Summary {
            minion: minion.clone(),
            jid: jid.clone(),
            time: Time::of_job(jid).map_or(now, |time| time.min(now)),
            is_test: false,
            is_highstate: call.is_highstate(),
            commits: Vec::new(),
            names: Vec::with_capacity(result.raw().len().min(1 << 20) / 5),
            durations: Vec::new(),
            notable: Vec::new(),
            states: 0,
        };
        summary.read_states(result.raw());
        let has_bad_status = retcode.and_then(|code| own(call, code)).is_some_and(Packed::is_truthy);
        if summary.states == 0 && was_declined(result) {
            return None;
        }
        if summary.states == 0 && (has_bad_status || !result.is_map() && result.is_truthy()) {
            summary.add([b""; 3], 0.0, Some((Outcome::Failed, text_of(result))));
        }
        let has = |outcome| summary.count(outcome) > 0;
        summary.is_test = call.asks_for_test().unwrap_or(has(Outcome::Pending) && !has(Outcome::Changed));
        if summary.is_test {
            summary
                .notable
                .iter_mut()
                .filter(|(_, it, _)| *it == Outcome::Changed)
                .for_each(|(_, it, _)| *it = Outcome::Pending);
        }
        Some(summary)
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.notable.iter().filter(|(_, own, _)| *own == outcome).count() as u64
    }

    /// How many states failed, by themselves or through a requisite.
    pub fn failures(&self) -> u64 {
        self.count(Outcome::Failed) + self.count(Outcome::Blocked)
    }

    /// The first state that failed by itself and its comment, in one sentence.
    pub fn first_failure(&self) -> Option<String> {
        let (place, _, comment) = self.notable.iter().find(|(_, outcome, _)| *outcome == Outcome::Failed)?;
        let name = self.names.split(|&byte| byte == b'\n').nth(*place as usize)?;
        Some(match super::StateName::read(name).to_string() {
            name if name.is_empty() => comment.clone(),
            name => format!("{name}: {comment}"),
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let notable: usize = self.notable.iter().map(|(.., comment)| 32 + comment.len()).sum();
        256 + self.names.capacity() + self.durations.len() + self.commits.len() + notable
    }

    fn read_states(&mut self, mut rest: &[u8]) -> Option<()> {
        let Shape::Map(count) = Shape::read(&mut rest).ok()? else { return None };
        for _ in 0..count {
            let key = Packed::split_any_depth(&mut rest)?.bytes().unwrap_or_default();
            let state = State::take(&mut rest)?;
            let Some(result) = state.result else { continue };
            // The key is `MODULE_|-ID_|-NAME_|-FUNCTION`. The name is left out, since it may be a command with a secret.
            let mut parts = key.split(|&byte| byte == b'|').map(|part| part.strip_suffix(b"_").unwrap_or(part));
            let module = parts.next().unwrap_or_default();
            let mut parts = parts.map(|part| part.strip_prefix(b"-").unwrap_or(part));
            let (id, function) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
            let outcome = match (result.is_truthy(), result.raw() == Packed::NIL.raw()) {
                (true, _) => state.has_changes.then(|| (Outcome::Changed, String::new())),
                (_, true) => Some((Outcome::Pending, String::new())),
                _ => {
                    let comment = text_of(state.comment.unwrap_or(Packed::NIL));
                    Some((if comment.starts_with(BLOCKED) { Outcome::Blocked } else { Outcome::Failed }, comment))
                }
            };
            push_name(&mut self.names, module, b'.');
            self.add([function, state.id.unwrap_or(id), state.sls], state.milliseconds, outcome);
        }
        Some(())
    }

    fn add(&mut self, names: [&[u8]; 3], milliseconds: f64, outcome: Option<(Outcome, String)>) {
        names.into_iter().zip(*b"\0\0\n").for_each(|(name, end)| push_name(&mut self.names, name, end));
        push_duration(&mut self.durations, milliseconds);
        self.notable.extend(outcome.map(|(outcome, comment)| (self.states, outcome, comment)));
        self.states += 1;
    }
}

impl<'s> State<'s> {
    /// Takes one value off `rest`. What is no map has no result.
    fn take(rest: &mut &'s [u8]) -> Option<Self> {
        let mut state = State::default();
        let mut inside = *rest;
        let Shape::Map(count) = Shape::read(&mut inside).ok()? else {
            return Packed::split_any_depth(rest).map(|_| state);
        };
        for _ in 0..count {
            let (name, value) = (Packed::split_any_depth(&mut inside)?, Packed::split_any_depth(&mut inside)?);
            match name.bytes().unwrap_or_default() {
                b"result" => state.result = Some(value),
                b"changes" => state.has_changes = value.is_truthy(),
                b"comment" => state.comment = Some(value),
                // Some releases give a text such as `12.3 ms`.
                b"duration" => {
                    let written = || value.str()?.trim_end_matches(" ms").parse().ok();
                    state.milliseconds = value.float().or_else(written).unwrap_or_default();
                }
                b"__sls__" => state.sls = value.bytes().unwrap_or_default(),
                b"__id__" => state.id = value.bytes(),
                _ => {}
            }
        }
        *rest = inside;
        Some(state)
    }
}

fn push_name(names: &mut Vec<u8>, name: &[u8], end: u8) {
    let name = &name[..name.len().min(MOST_NAME_BYTES)];
    names.extend(name.iter().map(|&byte| if byte == 0 || byte == b'\n' { b' ' } else { byte }));
    names.push(end);
}

/// A list gives a line for each item. Of a long text the start and the end are kept, since a traceback ends in its cause.
fn text_of(value: Packed<'_>) -> String {
    let plain = |value: Packed<'_>| match value.bytes() {
        Some(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        None if !value.is_truthy() => String::new(),
        None if value.raw().len() > 16 * MOST_COMMENT_BYTES => "(too long to keep)".into(),
        None => value.to_value(&Arena::default()).to_string(),
    };
    let text =
        if value.is_array() { Vec::from_iter(value.items().take(100).map(plain)).join("\n") } else { plain(value) };
    if text.len() <= MOST_COMMENT_BYTES {
        return text;
    }
    let [start, end] =
        [MOST_COMMENT_BYTES / 2, text.len() - MOST_COMMENT_BYTES / 2].map(|at| text.floor_char_boundary(at));
    format!("{} ... {}", &text[..start], &text[end..])
}

/// Another state run is under way (Salt's `state.running`), highstates are disabled, or the run was queued. Only the
/// first has no mark but its words.
fn was_declined(result: Packed<'_>) -> bool {
    let is_conflict = |line: Packed<'_>| {
        line.str().is_some_and(|line| line.starts_with("The function \"") && line.contains("\" is running as PID "))
    };
    result.items().next().is_some_and(is_conflict)
        || result.get("comment").and_then(Packed::str) == Some("Disabled")
        || result.get("queued").is_some_and(Packed::is_truthy)
}
