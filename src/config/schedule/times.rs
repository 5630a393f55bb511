//! Points in time as a schedule writes them. All are in the master's local time.

use chrono::{Datelike, Days, Month, NaiveDate, NaiveDateTime, NaiveTime, Timelike, Weekday};
use croner::Cron;
use croner::parser::CronParser;

pub const EXAMPLES: &str = "'17:30', '5:30pm', 'Monday 5pm' or '2030-01-31 17:30:00'";
/// With slashes the month comes first, as in Salt.
const DATE_FORMATS: [&str; 5] = ["%Y-%m-%d", "%m/%d/%Y", "%Y/%m/%d", "%B %d %Y", "%d %B %Y"];

/// A time of each day, a time of each week, or a single date and time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Daily(NaiveTime),
    Weekly(Weekday, NaiveTime),
    At(NaiveDateTime),
}

/// A job's `cron` expression, parsed.
#[derive(Clone, Debug, PartialEq)]
pub struct CronLine(Box<Cron>);

impl Moment {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(time) = text.trim().parse() {
            return Some(Moment::At(time));
        }
        let text = text.to_lowercase().replace(',', " ").replace(" am", "am").replace(" pm", "pm");
        let mut words: Vec<_> = text.split_whitespace().collect();
        let time = words.last().and_then(|word| time_of_day(word)).inspect(|_| _ = words.pop());
        let day = words.join(" ");
        let at = time.unwrap_or(NaiveTime::MIN);
        if day.is_empty() {
            return time.map(Moment::Daily);
        }
        let read = |format| NaiveDate::parse_from_str(&day, format).ok().filter(|date| date.year() >= 1000);
        let date = DATE_FORMATS.into_iter().find_map(read);
        date.map(|date| Moment::At(date.and_time(at))).or_else(|| Some(Moment::Weekly(day.parse().ok()?, at)))
    }

    /// What it means on that day. A weekday is that day or one of the next six.
    pub fn on(self, today: NaiveDate) -> NaiveDateTime {
        match self {
            Moment::Daily(time) => today.and_time(time),
            Moment::Weekly(day, time) => (today + Days::new(day.days_since(today.weekday()).into())).and_time(time),
            Moment::At(time) => time,
        }
    }

    pub fn after(self, time: NaiveDateTime) -> Option<NaiveDateTime> {
        time.date().iter_days().take(2).map(|day| self.on(day)).find(|next| *next > time)
    }
}

/// A bare number is no time: Salt would take it for a day of the month.
fn time_of_day(word: &str) -> Option<NaiveTime> {
    let half = [("am", 0), ("pm", 12)].into_iter().find_map(|(end, hours)| Some((word.strip_suffix(end)?, hours)));
    let digits = half.map_or(word, |(digits, _)| digits);
    let parts: Vec<u32> = digits.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let (hour, minute, second) = match parts[..] {
        [hour] if half.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = match half {
        Some((_, hours)) => (hour <= 12).then(|| hour % 12 + hours)?,
        None => hour,
    };
    NaiveTime::from_hms_opt(hour, minute, second)
}

impl CronLine {
    /// A sixth field has the seconds, as in Salt.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut fields: Vec<_> = text.split_whitespace().enumerate().map(unwrapped).collect();
        match fields.len() {
            6 => fields.rotate_right(1),
            7.. => return Err("it has more than six fields".into()),
            _ => {}
        }
        let cron = CronParser::builder().sloppy_ranges(true).build().parse(&fields.join(" "));
        cron.map(|cron| CronLine(Box::new(cron))).map_err(|error| error.to_string())
    }

    pub fn after(&self, time: NaiveDateTime) -> Option<NaiveDateTime> {
        self.0.find_next_occurrence(&time.with_nanosecond(0)?, false).ok()
    }
}

/// Splits each range that wraps around, such as `22-2`, which Salt takes and the parser does not.
fn unwrapped((index, field): (usize, &str)) -> String {
    const BOUNDS: [(u32, u32); 6] = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6), (0, 59)];
    let number = |word: &str| {
        let day = word.parse().ok().map(|day: Weekday| day.num_days_from_sunday());
        let month = word.parse().ok().map(|month: Month| month.number_from_month());
        word.parse().ok().or(day.filter(|_| index == 4)).or(month.filter(|_| index == 3))
    };
    let split = |part: &str| {
        let ((from, to), (least, most)) = (part.split_once('-')?, BOUNDS.get(index)?);
        let from = number(from)?;
        let to = number(to)?;
        (from > to).then(|| format!("{from}-{most},{least}-{to}"))
    };
    field.split(',').map(|part| split(part).unwrap_or_else(|| part.to_owned())).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Wednesday.
    const NOW: &str = "2030-01-30T12:00:00.5";

    #[test]
    fn times_mean_what_dateutil_makes_of_them() {
        let today = NOW.parse::<NaiveDateTime>().unwrap().date();
        let read = |text| Moment::parse(text).map(|moment| moment.on(today).to_string());
        for (text, expected) in [
            ("5:30pm", "2030-01-30 17:30:00"),
            ("12 AM", "2030-01-30 00:00:00"),
            ("12:15:09pm", "2030-01-30 12:15:09"),
            ("Monday 5pm", "2030-02-04 17:00:00"),
            ("wed 08:00", "2030-01-30 08:00:00"),
            ("2030-03-04", "2030-03-04 00:00:00"),
            ("2030-03-04T05:06:07", "2030-03-04 05:06:07"),
            ("03/04/2030 4:00pm", "2030-03-04 16:00:00"),
            ("Mar 4, 2030 16:00", "2030-03-04 16:00:00"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        for text in ["", "17", "25:00", "13pm", "soon", "03/04/30", "2030-03-04T05:06:07Z"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn cron_lines_mean_what_croniter_makes_of_them() {
        for (line, expected) in [
            ("*/15 * * * *", "2030-01-30 12:15:00"),
            ("0 12 * * *", "2030-01-31 12:00:00"),
            ("0 3 15 * sun", "2030-02-03 03:00:00"),
            ("5/20 * * * *", "2030-01-30 12:05:00"),
            ("0 0 L feb *", "2030-02-28 00:00:00"),
            ("* * * * * */10", "2030-01-30 12:00:10"),
            ("0 22-2 * * *", "2030-01-30 22:00:00"),
            ("0 0 * * fri-mon", "2030-02-01 00:00:00"),
            ("@weekly", "2030-02-03 00:00:00"),
        ] {
            assert_eq!(CronLine::parse(line).unwrap().after(NOW.parse().unwrap()).unwrap().to_string(), expected);
        }
        assert!(["61 * * * *", "* * *", ""].iter().all(|line| CronLine::parse(line).is_err()));
    }
}
