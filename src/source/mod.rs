//! Snapshots of git commits and of directories, and the poller.
