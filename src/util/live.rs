//! A value that a reload replaces while others go on using the one they took.

use std::sync::Arc;

use parking_lot::RwLock;

/// A shared pointer that can be swapped.
pub struct Live<T>(RwLock<Arc<T>>);

impl<T> Live<T> {
    pub fn new(value: Arc<T>) -> Self {
        Live(RwLock::new(value))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.read().clone()
    }

    /// Gives the old value, so that it is not dropped under the lock.
    pub fn replace(&self, value: Arc<T>) -> Arc<T> {
        std::mem::replace(&mut self.0.write(), value)
    }
}
