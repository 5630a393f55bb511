//! `max_event_size`. It is no hard limit: only long single values are replaced, so a highstate's return of many short
//! states stays whole at any size.
//!
//! In Salt 3007: `salt.utils.dicttrim.trim_dict`.

use super::event::TRIMMED;
use crate::model::Packed;
use crate::model::pack::Pack;

/// What Python's `sys.getsizeof` adds to the content of bytes, of a text and of a list.
const BYTES_OVERHEAD: usize = 33;
const TEXT_OVERHEAD: usize = 49;
const LIST_OVERHEAD: usize = 56;
const LIST_ITEM_BYTES: usize = 8;

/// The packed map `data` without its long values, or `None` if it stays as it is.
pub fn trim(data: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    if data.len() + BYTES_OVERHEAD <= max_bytes {
        return None;
    }
    let mut trimmed = None;
    for tenths in (1..=5).rev() {
        trimmed = without_values_over(data, max_bytes * tenths / 10);
        if trimmed.as_ref().is_some_and(|trimmed| trimmed.len() + BYTES_OVERHEAD < max_bytes) {
            break;
        }
    }
    trimmed
}

/// Looks into maps at any depth, but not into lists. `None` if there is no such value.
fn without_values_over(data: &[u8], longest: usize) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    let mut rest = data;
    let mut uncopied = data;
    // A map within a map only adds its entries to those that follow.
    let mut entries = u64::from(rmp::decode::read_map_len(&mut rest).ok()?);
    while entries > 0 {
        entries -= 1;
        Packed::split_any_depth(&mut rest)?;
        let before = rest;
        if let Ok(length) = rmp::decode::read_map_len(&mut rest) {
            entries += u64::from(length);
            continue;
        }
        rest = before;
        if size_in_python(Packed::split_any_depth(&mut rest)?) > longest {
            out.extend_from_slice(&uncopied[..uncopied.len() - before.len()]);
            TRIMMED.pack(&mut out);
            uncopied = rest;
        }
    }
    (!out.is_empty()).then(|| [&out, uncopied].concat())
}

/// `sys.getsizeof`, which does not count what is in a list.
fn size_in_python(value: Packed<'_>) -> usize {
    if let Some(text) = value.str() {
        if text.is_ascii() {
            return TEXT_OVERHEAD + text.len();
        }
        // Every character takes as much room as the widest.
        let width = match text.chars().max().map_or(0, u32::from) {
            ..=0xff => 1,
            0x100..=0xffff => 2,
            _ => 4,
        };
        return TEXT_OVERHEAD + width * text.chars().count();
    }
    match value.bytes() {
        Some(bytes) => BYTES_OVERHEAD + bytes.len(),
        None if value.is_array() => LIST_OVERHEAD + LIST_ITEM_BYTES * value.items().count(),
        None => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pack::Map;

    /// The results are those of `trim_dict(packed, 1000, is_msgpacked=True, use_bin_type=True)`.
    #[test]
    fn many_short_values_stay_and_so_does_a_short_list_of_long_ones() {
        let states = |last: &str| {
            let states =
                (0..100).fold(Map::new(), |map, n| map.with(&n.to_string(), Map::new().with("comment", "fine")));
            let data = Map::new().with("return", states.with("last", Map::new().with("comment", last)));
            data.with("list", &["x".repeat(2000)][..]).finish()
        };
        assert_eq!(trim(&states(&"x".repeat(51)), 1000), None);
        assert_eq!(trim(&states(&"x".repeat(52)), 1000), Some(states(TRIMMED)));
    }
}
