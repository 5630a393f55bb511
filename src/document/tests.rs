use std::io::Write;

use super::*;
use crate::model::json;
use crate::yaml;

/// Larger than a part at three levels, with keys out of order.
fn large_value(arena: &Arena) -> Value<'_> {
    let line = arena.str("tide \"é\" 😀 ".repeat(2000));
    let small = json::parse(arena, r#"{"z": [1, 2.5, null, {}], "a": "x\ny", "m": []}"#).unwrap();
    let copy = || Part::of(small).to_value(arena);
    let lines = arena.list((0..20).map(|_| arena.dict([("text", line), ("more", copy())])));
    let long = arena.str("x".repeat(PART_BYTES + 1));
    arena.dict([("web", arena.dict([("lines", lines), ("long", long)]).into()), ("db", copy())]).into()
}

fn in_file(bytes: &[u8]) -> Document {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Document::in_file(file, bytes.len() as u64, Path::new("return.p"))
}

/// In memory, in a file, and put together from spooled and deferred values.
fn forms(value: Value<'_>) -> [Document; 3] {
    let mut spool = Spool::new(std::env::temp_dir());
    let entries = value.as_dict().unwrap().iter().map(|(key, value)| {
        let kept = spool.keep(Part::of(value)).unwrap();
        (key, Document::deferred(move || Ok(kept.clone())))
    });
    [Document::of(value), in_file(&value.packed()), Document::map(entries)]
}

fn written(write: impl FnOnce(text::Sink<'_>) -> Result<(), String>) -> String {
    let mut out = String::new();
    write(&mut |text| {
        out += text;
        Ok(())
    })
    .unwrap();
    out
}

#[test]
fn each_form_gives_the_bytes_and_the_texts_of_the_whole_value() {
    let arena = Arena::default();
    let value = large_value(&arena);
    let packed = value.packed();
    let pretty = json::Style { indent: Some("  "), sort_keys: true, ..json::Style::default() };
    let flow = yaml::Style { flow: Some(true), ..yaml::Style::BLOCK };
    for document in forms(value) {
        let pieces: Vec<_> = document.clone().pieces().map(Result::unwrap).collect();
        assert!(pieces.iter().all(|piece| piece.len() < PART_BYTES + 100) && pieces.concat() == packed);
        assert!(document.load().unwrap().raw() == packed);
        assert!(document.load_up_to(packed.len() - 1).unwrap().is_none());
        for style in [json::Style::default(), pretty] {
            assert!(written(|sink| text::json(&document, style, sink)) == json::dump(value, style).unwrap());
        }
        for style in [yaml::Style::BLOCK, flow] {
            assert!(written(|sink| text::yaml(&document, style, sink)) == yaml::dump(value, style).unwrap());
        }
        assert!(written(|sink| text::python(&document, sink)) == value.to_string());
    }
}

#[test]
fn an_outline_reads_nothing() {
    let unread = Document::deferred(|| Err("gone".into()));
    let document = Document::map([("a", Document::of(true)), ("b", Document::list([unread]))]);
    assert_eq!(document.outline("-").to_value(&Arena::default()).to_string(), "{'a': True, 'b': ['-']}");
    assert!(document.at_hand(usize::MAX).is_none());
    assert_eq!(document.pieces().collect::<Vec<_>>(), [Err("gone".into())]);
}

#[test]
fn a_damaged_file_is_an_error_that_names_it() {
    let packed = large_value(&Arena::default()).packed();
    let nested = [vec![0x91; 300], "x".repeat(PART_BYTES).packed()].concat();
    for bytes in [&packed[..packed.len() - 1], &[&packed[..], &[0]].concat(), &nested] {
        let outcome = text::python(&in_file(bytes), &mut |_| Ok(()));
        assert!(outcome.unwrap_err().starts_with("cannot read return.p: the msgpack value is"));
    }
}
