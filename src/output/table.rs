//! The `table` outputter, which draws each list that it finds.
//!
//! In Salt 3007: `salt.output.table_out`.

use crate::model::text::sanitize;
use crate::model::{Value, sort_by_key};

/// A cell's text is broken at a space before it gets this wide.
const CELL_WIDTH: usize = 50;
const STEP: usize = 4;

/// `None` for data that Salt cannot draw either, such as a list of numbers.
pub fn write(value: Value<'_>) -> Option<String> {
    let mut lines = Vec::new();
    add_value(&mut lines, value, 0)?;
    Some(lines.iter().map(|line| format!("{}\n", sanitize(line))).collect())
}

fn add_value(lines: &mut Vec<String>, value: Value<'_>, indent: usize) -> Option<()> {
    match value {
        Value::List(list) => add_table(lines, &list.to_vec(), indent + STEP),
        Value::Dict(_) => sorted_entries(value)?.into_iter().try_for_each(|(key, value)| {
            lines.extend([format!("{:indent$}{key}:", ""), format!("{:indent$}----------", "")]);
            add_value(lines, value, if matches!(value, Value::List(_)) { indent } else { indent + STEP })
        }),
        _ => Some(()),
    }
}

fn add_table(lines: &mut Vec<String>, items: &[Value<'_>], indent: usize) -> Option<()> {
    let Some(&first) = items.first().filter(|first| items.iter().all(|item| item.type_name() == first.type_name()))
    else {
        return Some(());
    };
    let mut rows = items.iter().map(|&item| cells(item)).collect::<Option<Vec<_>>>()?;
    if first.as_dict().is_some() {
        rows.insert(0, sorted_entries(first)?.iter().map(|(key, _)| heading(&key.to_string())).collect());
    }
    let rows: Vec<_> = rows.iter().map(|row| printed_lines(row)).collect::<Option<_>>()?;
    let columns = rows.iter().flatten().map(Vec::len).min()?;
    let width_of = |column: usize| rows.iter().flatten().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns).map(width_of).collect();
    let rule = format!("{:indent$}{}", "", "-".repeat(widths.iter().sum::<usize>() + 3 * columns + 1));
    lines.push(rule.clone());
    for row in rows {
        for line in row {
            let cells: Vec<_> = line.iter().zip(&widths).map(|(text, &width)| centred(text, width)).collect();
            lines.push(format!("{:indent$}| {} |", "", cells.join(" | ")));
        }
        lines.push(rule.clone());
    }
    Some(())
}

fn cells(row: Value<'_>) -> Option<Vec<String>> {
    match row {
        Value::Str(text) => Some(vec![text.into()]),
        Value::List(list) => list.iter().map(|cell| cell.as_str().map(String::from)).collect(),
        _ => Some(sorted_entries(row)?.iter().map(|(_, cell)| cell.to_string()).collect()),
    }
}

/// As in Salt, a row gets as many lines as its shortest cell has.
fn printed_lines(row: &[String]) -> Option<Vec<Vec<String>>> {
    let cells: Vec<_> = row.iter().map(|text| wrapped(text)).collect();
    let cells: Vec<Vec<_>> = cells.iter().map(|text| text.split('\n').collect()).collect();
    let height = cells.iter().map(Vec::len).min()?;
    Some((0..height).map(|line| cells.iter().map(|cell| cell[line].to_owned()).collect()).collect())
}

fn wrapped(text: &str) -> String {
    let mut words = text.split(' ');
    let mut wrapped = words.next().unwrap_or_default().to_owned();
    for word in words {
        let ends = [wrapped.rsplit('\n').next(), word.split('\n').next()];
        let width: usize = ends.into_iter().flatten().map(|end| end.chars().count()).sum();
        wrapped.push(if width >= CELL_WIDTH { '\n' } else { ' ' });
        wrapped.push_str(word);
    }
    wrapped
}

/// As Python's `str.center`.
fn centred(text: &str, width: usize) -> String {
    let spare = width - text.chars().count();
    let before = spare / 2 + (spare & width & 1);
    format!("{:before$}{text}{:after$}", "", "", after = spare - before)
}

/// `ip_address` becomes `Ip Address`.
fn heading(key: &str) -> String {
    let mut heading = String::new();
    for c in key.replace('_', " ").chars() {
        match heading.ends_with(char::is_alphabetic) {
            true => heading.extend(c.to_lowercase()),
            false => heading.extend(c.to_uppercase()),
        }
    }
    heading
}

pub(super) fn sorted_entries(value: Value<'_>) -> Option<Vec<(Value<'_>, Value<'_>)>> {
    let mut entries: Vec<_> = value.as_dict()?.iter().collect();
    sort_by_key(&mut entries, false, |(key, _)| key).ok()?;
    Some(entries)
}
