//! The events that listeners have yet to read. They are kept once for all, in blocks: the newest in memory, and the
//! others on disk. Each listener has a place among them, and a block goes when the last listener has left it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::error;

use crate::util::spill::{Extent, Spill};
use crate::wire::event::Event;

/// A block is closed once it has this much. It is written and read as a whole.
const BLOCK_BYTES: usize = 128 << 10;
/// Blocks go to disk once those in memory take more.
const MEMORY_BYTES: usize = 8 << 20;
/// What they may take while the disk takes none.
const MEMORY_BYTES_WITHOUT_DISK: usize = 64 << 20;
/// What an event costs beside its own bytes.
const OVERHEAD_BYTES: usize = 64;

/// The end at which events come in.
pub struct Backlog {
    shared: Arc<Shared>,
    spill: Spill,
    limit_bytes: usize,
    /// How long a listener may read nothing while it keeps events on disk.
    patience: Duration,
}

/// One listener's place in the backlog.
pub struct Listener {
    shared: Arc<Shared>,
    /// The numbers of its block and of its next event.
    block: u64,
    place: u64,
    /// The rest of its block, if that was on disk.
    loaded: VecDeque<Arc<Event>>,
    has_failed: bool,
}

/// Why a listener gets no more events.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum CutOff {
    #[error("it reads too slowly (saltern: listener_backlog_bytes)")]
    TooFarBehind,
    #[error("it has stopped reading (saltern: listener_seconds)")]
    Stopped,
    #[error("it is behind, and the disk cannot keep the events that it has not read")]
    NoDisk,
}

struct Shared {
    blocks: Mutex<Blocks>,
    has_grown: Notify,
    has_cut_off: Notify,
}

struct Blocks {
    /// Never empty. The last is open for more events.
    all: VecDeque<Block>,
    /// The number of the first.
    first: u64,
    bytes: usize,
    /// The numbers of the closed blocks that are in memory and not being written, oldest first, and their bytes.
    unwritten: VecDeque<u64>,
    unwritten_bytes: usize,
    listeners: usize,
    last_cut_off: CutOff,
}

struct Block {
    content: Content,
    /// The numbers of its first event, and of the one after its last.
    start: u64,
    end: u64,
    bytes: usize,
    /// Those whose place is in it.
    listeners: usize,
    /// When it last grew, or one of its listeners last moved.
    touched: Instant,
}

enum Content {
    InMemory(Vec<Arc<Event>>),
    /// Each event's body, after its length in four bytes.
    OnDisk(Extent),
}

impl Backlog {
    pub fn new(spill: Spill, limit_bytes: usize, patience: Duration) -> Self {
        let blocks = Blocks {
            all: [Block::starting_at(0)].into(),
            first: 0,
            bytes: 0,
            unwritten: VecDeque::new(),
            unwritten_bytes: 0,
            listeners: 0,
            last_cut_off: CutOff::TooFarBehind,
        };
        let shared = Shared { blocks: blocks.into(), has_grown: Notify::new(), has_cut_off: Notify::new() };
        Backlog { shared: shared.into(), spill, limit_bytes, patience }
    }

    pub fn has_listeners(&self) -> bool {
        self.shared.blocks.lock().listeners > 0
    }

    /// Every listener has read the events with lower numbers.
    pub fn oldest(&self) -> u64 {
        self.shared.blocks.lock().all[0].start
    }

    /// The listener gets what is added from now on.
    pub fn listen(&self) -> Listener {
        let mut blocks = self.shared.blocks.lock();
        blocks.listeners += 1;
        let block = blocks.open_number();
        let open = blocks.open();
        open.listeners += 1;
        Listener { shared: self.shared.clone(), block, place: open.end, loaded: VecDeque::new(), has_failed: false }
    }

    /// Gives the event's number, unless nobody listens. It may wait for the disk, but never for a listener.
    pub fn add(&self, event: &Arc<Event>) -> Option<u64> {
        let mut blocks = self.shared.blocks.lock();
        if blocks.listeners == 0 {
            return None;
        }
        self.cut_off_while(&mut blocks, CutOff::TooFarBehind, |blocks| blocks.bytes >= self.limit_bytes);
        let number = blocks.push(event);
        let is_crowded = blocks.unwritten_bytes > MEMORY_BYTES;
        drop(blocks);
        self.shared.has_grown.notify_waiters();
        if is_crowded {
            self.make_room_in_memory();
        }
        Some(number)
    }

    /// Call it every few seconds. Many of Salt's programs connect and never read, and would keep the disk busy.
    pub fn cut_off_stopped_listeners(&self) {
        let has_stopped =
            |blocks: &Blocks| blocks.bytes > MEMORY_BYTES && blocks.all[0].touched.elapsed() > self.patience;
        self.cut_off_while(&mut self.shared.blocks.lock(), CutOff::Stopped, has_stopped);
    }

    fn make_room_in_memory(&self) {
        loop {
            let Some((number, events)) = self.shared.blocks.lock().next_to_write() else { return };
            let extent = self.write(&events);
            let mut blocks = self.shared.blocks.lock();
            let Some(block) = blocks.get(number) else { continue };
            if let Some(extent) = extent {
                block.content = Content::OnDisk(extent);
                continue;
            }
            let bytes = block.bytes;
            let position = blocks.unwritten.partition_point(|other| *other < number);
            blocks.unwritten.insert(position, number);
            blocks.unwritten_bytes += bytes;
            let is_full = |blocks: &Blocks| {
                blocks.unwritten_bytes - bytes.min(blocks.unwritten_bytes) > MEMORY_BYTES_WITHOUT_DISK
            };
            return self.cut_off_while(&mut blocks, CutOff::NoDisk, is_full);
        }
    }

    fn write(&self, events: &[Arc<Event>]) -> Option<Extent> {
        // Only the last can be long, and it is not copied.
        let (last, others) = events.split_last()?;
        let length = |event: &Event| (event.body().len() as u32).to_be_bytes();
        let mut start = Vec::new();
        for event in others {
            start.extend(length(event));
            start.extend_from_slice(event.body());
        }
        start.extend(length(last));
        self.spill.write(&[&start, last.body()])
    }

    /// Drops the oldest block, and with it the listeners there, for as long as `condition` holds.
    fn cut_off_while(&self, blocks: &mut Blocks, cause: CutOff, condition: impl Fn(&Blocks) -> bool) {
        while blocks.all.len() > 1 && condition(blocks) {
            blocks.listeners -= std::mem::take(&mut blocks.all[0].listeners);
            blocks.last_cut_off = cause;
            blocks.drop_what_is_read();
            self.shared.has_cut_off.notify_waiters();
        }
    }
}

impl Listener {
    /// `None` once the listener is cut off. Safe to cancel.
    pub async fn next(&mut self) -> Option<Arc<Event>> {
        // With a backlog there is always another event, and other tasks must get their turn.
        tokio::task::coop::consume_budget().await;
        let shared = self.shared.clone();
        loop {
            let has_grown = shared.has_grown.notified();
            if let Some(event) = self.take().ok()? {
                return Some(event);
            }
            has_grown.await;
        }
    }

    /// The number of its next event.
    pub fn place(&self) -> u64 {
        self.place
    }

    pub fn is_up_to_date(&self) -> bool {
        self.place == self.shared.blocks.lock().open().end
    }

    /// Ends once the listener is cut off.
    pub async fn cut_off(&self) -> CutOff {
        loop {
            let has_cut_off = self.shared.has_cut_off.notified();
            if self.has_failed || self.block < self.shared.blocks.lock().first {
                return self.cause();
            }
            has_cut_off.await;
        }
    }

    /// For a listener that has been cut off.
    pub fn cause(&self) -> CutOff {
        if self.has_failed { CutOff::NoDisk } else { self.shared.blocks.lock().last_cut_off }
    }

    /// `Ok(None)` if it is up to date.
    fn take(&mut self) -> Result<Option<Arc<Event>>, CutOff> {
        while !self.has_failed {
            let mut blocks = self.shared.blocks.lock();
            let cause = blocks.last_cut_off;
            let block = blocks.get(self.block).ok_or(cause)?;
            if self.place == block.end {
                return Ok(None);
            }
            let index = (self.place - block.start) as usize;
            let event = match (self.loaded.pop_front(), &block.content) {
                (Some(event), _) => event,
                (None, Content::InMemory(events)) => events[index].clone(),
                (None, Content::OnDisk(extent)) => {
                    let extent = extent.clone();
                    drop(blocks);
                    self.load(&extent, index);
                    continue;
                }
            };
            self.place += 1;
            block.touched = Instant::now();
            if self.place == block.end && block.is_closed() {
                block.listeners -= 1;
                self.block += 1;
                if let Some(next) = blocks.get(self.block) {
                    next.listeners += 1;
                    next.touched = Instant::now();
                }
                blocks.drop_what_is_read();
            }
            return Ok(Some(event));
        }
        Err(CutOff::NoDisk)
    }

    fn load(&mut self, extent: &Extent, already_read: usize) {
        let bytes =
            extent.read().inspect_err(|error| error!("Cannot read a listener's events back from disk: {error}"));
        let bytes = bytes.unwrap_or_default();
        let mut rest = bytes.as_slice();
        let events = std::iter::from_fn(|| {
            let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
            Event::from_body(rest.split_off(..length as usize)?).map(Arc::new)
        });
        self.loaded = events.skip(already_read).collect();
        self.has_failed = self.loaded.is_empty();
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut blocks = self.shared.blocks.lock();
        if let Some(block) = blocks.get(self.block) {
            block.listeners -= 1;
            blocks.listeners -= 1;
            blocks.drop_what_is_read();
        }
    }
}

impl CutOff {
    /// Its label in `limit_hits_total`, if a limit is the cause.
    pub fn limit(self) -> Option<&'static str> {
        match self {
            CutOff::TooFarBehind => Some("listener_backlog_bytes"),
            CutOff::Stopped => Some("listener_seconds"),
            CutOff::NoDisk => None,
        }
    }
}

impl Blocks {
    fn get(&mut self, number: u64) -> Option<&mut Block> {
        self.all.get_mut(number.checked_sub(self.first)? as usize)
    }

    fn open_number(&self) -> u64 {
        self.first + self.all.len() as u64 - 1
    }

    fn open(&mut self) -> &mut Block {
        self.all.back_mut().expect("the open block is never dropped")
    }

    fn push(&mut self, event: &Arc<Event>) -> u64 {
        let bytes = event.body().len() + OVERHEAD_BYTES;
        self.bytes += bytes;
        let block_number = self.open_number();
        let open = self.open();
        if let Content::InMemory(events) = &mut open.content {
            events.push(event.clone());
        }
        open.end += 1;
        open.bytes += bytes;
        open.touched = Instant::now();
        let Block { end, bytes, .. } = *open;
        if open.is_closed() {
            self.all.push_back(Block::starting_at(end));
            self.unwritten.push_back(block_number);
            self.unwritten_bytes += bytes;
            self.drop_what_is_read();
        }
        end - 1
    }

    /// The number and the events of a block that must leave memory.
    fn next_to_write(&mut self) -> Option<(u64, Vec<Arc<Event>>)> {
        let number = self.unwritten.pop_front_if(|_| self.unwritten_bytes > MEMORY_BYTES)?;
        self.unwritten_bytes -= self.get(number)?.bytes;
        match &self.get(number)?.content {
            Content::InMemory(events) => Some((number, events.clone())),
            Content::OnDisk(_) => None,
        }
    }

    fn drop_what_is_read(&mut self) {
        while let Some(block) = self.all.pop_front_if(|block| block.listeners == 0 && block.is_closed()) {
            if self.unwritten.pop_front_if(|number| *number == self.first).is_some() {
                self.unwritten_bytes -= block.bytes;
            }
            self.first += 1;
            self.bytes -= block.bytes;
        }
        if self.all.len() == 1 {
            self.all.shrink_to(64);
        }
    }
}

impl Block {
    fn starting_at(start: u64) -> Self {
        let content = Content::InMemory(Vec::new());
        Block { content, start, end: start, bytes: 0, listeners: 0, touched: Instant::now() }
    }

    fn is_closed(&self) -> bool {
        self.bytes >= BLOCK_BYTES
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn backlog(directory: &Path, limit_bytes: usize, patience: Duration) -> Backlog {
        Backlog::new(Spill::new("a test of backlogs", directory.into()), limit_bytes, patience)
    }

    /// Every third is long.
    fn event(number: usize) -> Arc<Event> {
        let filler = vec![0; if number.is_multiple_of(3) { 300_000 } else { 100 }];
        Event::from_body(&[format!("{number}\n\n").as_bytes(), &filler].concat()).unwrap().into()
    }

    #[tokio::test]
    async fn a_slow_listener_gets_everything_in_order_from_disk() {
        let directory = tempfile::tempdir().unwrap();
        let backlog = backlog(directory.path(), usize::MAX, Duration::MAX);
        let mut quick = backlog.listen();
        let mut slow = backlog.listen();
        let first = event(0);
        backlog.add(&first);
        assert_eq!(quick.next().await.as_ref(), Some(&first));
        for number in 1..300 {
            backlog.add(&event(number));
            assert_eq!(quick.next().await, Some(event(number)));
            // It stops in the middle of a block.
            if number == 1 {
                assert_eq!([slow.next().await, slow.next().await], [Some(event(0)), Some(event(1))]);
            }
            assert!(backlog.shared.blocks.lock().unwritten_bytes <= MEMORY_BYTES);
        }
        backlog.cut_off_stopped_listeners();
        for number in 2..300 {
            assert_eq!(slow.next().await, Some(event(number)));
        }
        assert!(slow.is_up_to_date() && backlog.shared.blocks.lock().bytes < BLOCK_BYTES);
        drop((quick, slow));
        assert!(!backlog.has_listeners());
    }

    #[tokio::test]
    async fn only_the_listener_at_fault_is_cut_off_and_is_told_why() {
        let directory = tempfile::tempdir().unwrap();
        let cases = [
            (backlog(directory.path(), 1 << 20, Duration::MAX), CutOff::TooFarBehind),
            (backlog(directory.path(), usize::MAX, Duration::ZERO), CutOff::Stopped),
            (backlog(&directory.path().join("missing"), usize::MAX, Duration::MAX), CutOff::NoDisk),
        ];
        for (backlog, cause) in cases {
            let mut quick = backlog.listen();
            let mut deaf = backlog.listen();
            for number in 0..750 {
                backlog.add(&event(number));
                assert_eq!(quick.next().await, Some(event(number)));
                backlog.cut_off_stopped_listeners();
            }
            assert_eq!((deaf.next().await, deaf.cut_off().await), (None, cause));
            assert!(backlog.shared.blocks.lock().bytes < BLOCK_BYTES);
        }
    }
}
