//! A queue limited in bytes, in which senders take turns. One that floods it waits for itself alone, and loses its own
//! items first.

use std::collections::VecDeque;
use std::hash::Hash;

use hashlink::LinkedHashMap;

/// Room for more senders than this is given back once the queue is empty.
const USUAL_SENDERS: usize = 64;

/// Items of type `T`, in one line for each sender `S`.
pub struct FairQueue<S, T> {
    /// The sender whose turn is next comes first. None has an empty line.
    lines: LinkedHashMap<S, Line<T>>,
    length: usize,
    bytes: usize,
}

struct Line<T> {
    items: VecDeque<(T, usize)>,
    bytes: usize,
}

impl<S, T> Default for FairQueue<S, T> {
    fn default() -> Self {
        FairQueue { lines: LinkedHashMap::new(), length: 0, bytes: 0 }
    }
}

impl<S: Clone + Hash + Eq, T> FairQueue<S, T> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A full queue drops the latest items of whoever has the most waiting, and gives the sender of each.
    /// An empty one takes an item of any size.
    pub fn push(&mut self, sender: S, item: T, bytes: usize, limit: usize) -> Vec<S> {
        let waiting = self.lines.get(&sender).map_or(0, |line| line.bytes);
        let mut losers = Vec::new();
        while self.bytes + bytes > limit && !self.is_empty() {
            // A flood is mostly known without a look at every line.
            let has_rivals = self.bytes - waiting > waiting + bytes;
            let greediest = has_rivals.then(|| self.lines.iter_mut().max_by_key(|(_, line)| line.bytes)).flatten();
            let Some((greediest, line)) = greediest.filter(|(_, line)| line.bytes > waiting + bytes) else {
                losers.push(sender);
                return losers;
            };
            let greediest = greediest.clone();
            let freed = line.items.pop_back().map_or(0, |(_, bytes)| bytes);
            line.bytes -= freed;
            (self.length, self.bytes) = (self.length - 1, self.bytes - freed);
            if line.items.is_empty() {
                self.lines.remove(&greediest);
            }
            losers.push(greediest);
        }
        (self.length, self.bytes) = (self.length + 1, self.bytes + bytes);
        if !self.lines.contains_key(&sender) {
            self.lines.insert(sender.clone(), Line { items: VecDeque::new(), bytes: 0 });
        }
        let line = &mut self.lines[&sender];
        line.bytes += bytes;
        line.items.push_back((item, bytes));
        losers
    }

    pub fn pop(&mut self) -> Option<T> {
        let (sender, mut line) = self.lines.pop_front()?;
        let (item, bytes) = line.items.pop_front()?;
        line.bytes -= bytes;
        (self.length, self.bytes) = (self.length - 1, self.bytes - bytes);
        if !line.items.is_empty() {
            self.lines.insert(sender, line);
        } else if self.is_empty() && self.lines.capacity() > USUAL_SENDERS {
            self.lines = LinkedHashMap::new();
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flooder_loses_its_latest_and_the_others_nothing() {
        let mut turns = FairQueue::default();
        let losers: Vec<_> = (0..6).flat_map(|number| turns.push("flood", number, 10, 40)).collect();
        assert_eq!(losers, ["flood", "flood"]);
        assert_eq!(turns.push("calm", 100, 15, 40), ["flood", "flood"]);
        assert_eq!((turns.len(), turns.bytes()), (3, 35));
        assert_eq!(std::iter::from_fn(|| turns.pop()).collect::<Vec<_>>(), [0, 100, 1]);
        assert_eq!((turns.push("large", 7, 1000, 40), turns.pop(), turns.bytes()), (vec![], Some(7), 0));
    }
}
