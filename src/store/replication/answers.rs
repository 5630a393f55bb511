//! Where a thread that has asked all nodes to do something waits for their answers.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// For each of this node's open requests, the nodes that have answered, with the problems that they had.
#[derive(Default)]
pub struct Answers {
    by_request: Mutex<BTreeMap<String, BTreeMap<i64, Vec<String>>>>,
    has_answer: Condvar,
}

impl Answers {
    pub fn open(&self, request: &str) {
        self.by_request.lock().insert(request.into(), BTreeMap::new());
    }

    pub fn is_open(&self, request: &str) -> bool {
        self.by_request.lock().contains_key(request)
    }

    pub fn close(&self, request: &str) {
        self.by_request.lock().remove(request);
    }

    /// An answer to a request that is not open here is dropped.
    pub fn add(&self, request: &str, node: i64, problems: Vec<String>) {
        if let Some(answers) = self.by_request.lock().get_mut(request) {
            answers.insert(node, problems);
            self.has_answer.notify_all();
        }
    }

    /// Blocks until `node` has answered, but not past `deadline`.
    pub fn wait_for(&self, request: &str, node: i64, deadline: Instant) -> Option<Vec<String>> {
        let mut by_request = self.by_request.lock();
        loop {
            if let Some(problems) = by_request.get_mut(request)?.remove(&node) {
                return Some(problems);
            }
            if Instant::now() >= deadline {
                return None;
            }
            self.has_answer.wait_until(&mut by_request, deadline);
        }
    }
}
