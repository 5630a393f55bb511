//! A mirror's record of the commits that were served. Each line is `SECONDS COMMIT REF`, and then any reason.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::folder::{self, Folder};

const FILE: &str = "journal";
const MOST_LINES: usize = 2000;

/// A commit's coming into service.
#[derive(Clone)]
pub struct Served {
    pub time: SystemTime,
    pub commit: String,
    pub reference: String,
    /// Such as `pinned by ann`; empty for a commit that was simply the newest.
    pub reason: String,
}

impl Folder {
    /// Oldest first.
    pub fn journal(&self) -> Vec<Served> {
        let text = std::fs::read_to_string(self.0.join(FILE)).unwrap_or_default();
        let read = |line: &str| {
            let mut words = line.splitn(4, ' ');
            let time = UNIX_EPOCH + Duration::from_secs(words.next()?.parse::<u32>().ok()?.into());
            let mut word = || words.next().map(String::from);
            Some(Served { time, commit: word()?, reference: word()?, reason: word().unwrap_or_default() })
        };
        text.lines().filter_map(read).collect()
    }

    pub fn has_journal(&self) -> bool {
        self.0.join(FILE).exists()
    }

    /// Leaves out `news` that say again what the last line of their branch says. A commit that they have `replaced`
    /// is added if its branch has no line, since it was then served from the start.
    pub fn add_to_journal(&self, mut replaced: Vec<Served>, mut news: Vec<Served>) -> std::io::Result<()> {
        let mut lines = self.journal();
        replaced.retain(|first| lines.iter().all(|old| old.reference != first.reference));
        replaced.iter_mut().for_each(|first| first.time = lines.first().map_or(first.time, |oldest| oldest.time));
        lines.splice(..0, replaced);
        news.retain(|new| {
            let last = lines.iter().rfind(|old| old.reference == new.reference);
            last.is_none_or(|last| (&last.commit, &last.reason) != (&new.commit, &new.reason))
        });
        if news.is_empty() {
            return Ok(());
        }
        lines.extend(news);
        let line = |Served { time, commit, reference, reason }: &Served| {
            let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            format!("{seconds} {commit} {reference} {}\n", reason.replace('\n', " "))
        };
        let text: String = lines[lines.len().saturating_sub(MOST_LINES)..].iter().map(line).collect();
        folder::replace(&self.0.join(FILE), &text, |_| Ok(()))
    }
}
