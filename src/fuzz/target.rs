//! Targets: `not` negates, a fault does not depend on the minion, and the data that a selection leaves unread
//! does not matter.

use std::sync::LazyLock;

use super::{BUDGET, seed};
use crate::model::pack::Pack;
use crate::model::target::{Error, Kind, Nodegroups, Subject};
use crate::model::{Arena, Packed, Value};
use crate::targeting::{Needs, Target, excerpt};
use crate::yaml::{self, Dialect};

const KINDS: [(&str, &str); 12] = [
    ("compound", "G@os:Deb* and not ( L@db1,db2 or E@^web\\d+$ ) or N@all and S@10.0.0.0/8 not J|@site|name|a.s"),
    ("compound_pillar_exact", "I@site:name:ams or J@roles:web or P@os:(?i)[a-e]+ or R@range"),
    ("glob", "w?b[0-9!]*"),
    ("pcre", "(?x)(?P<c>w)e{1,2}b # comment\n[^\\]\\101-z](?!x)\\Z"),
    ("list", "db1,web1"),
    ("grain", "site:*:17"),
    ("grain_pcre", "disks:0:size:1.*"),
    ("pillar", "*:ams"),
    ("pillar_pcre", "ports:80:h(t)\\1p"),
    ("pillar_exact", "roles:-1:café"),
    ("ipcidr", "2001:db8::/32"),
    ("nodegroup", "all"),
];
const DELIMITERS: [&str; 4] = [":", "|", "é", "::"];
const GROUPS: [(&str, &str); 5] = [
    ("all", "N@web or N@names or N@loop"),
    ("web", "G@roles:web or I@site:name:ams"),
    ("names", "db1 web[12]"),
    ("loop", "N@all"),
    ("none", ""),
];
const DATA: &str = "{os: Debian, roles: [web, café], site: {name: ams, rack: {unit: 17}}, ports: {80: http, true: ~}, \
    disks: [{size: 1.5}, []], ipv4: [10.0.0.1, x], ipv6: '2001:db8::1%eth0', 7: seven, '': {}, a@b: 1}";

static NODEGROUPS: LazyLock<Nodegroups> = LazyLock::new(|| {
    GROUPS.map(|(name, words)| (name.into(), words.split_whitespace().map(String::from).collect())).into()
});
static PACKED: LazyLock<Vec<u8>> =
    LazyLock::new(|| yaml::load(&Arena::default(), DATA, Dialect::Plain).unwrap().packed());

pub fn check(choice: usize, data: &[u8]) {
    let kind = Kind::named(KINDS[choice % KINDS.len()].0).unwrap();
    let text = &*String::from_utf8_lossy(data);
    let delimiter = DELIMITERS[choice / KINDS.len() % DELIMITERS.len()];
    _ = BUDGET.run(|| {
        let arena = Arena::default();
        let unpack = |packed: &[u8]| Packed::parse(arena.slice(packed)).unwrap().to_value(&arena);
        let minion = Subject { id: "web1", grains: unpack(&PACKED), pillar: unpack(&PACKED), nodegroups: &NODEGROUPS };
        let outcome = minion.matches(kind, text, delimiter);

        let needs = Needs::of(&NODEGROUPS, Target { kind, text, delimiter });
        let whole = Packed::parse(&PACKED).unwrap();
        let read = |words: &[&str]| if words.is_empty() { Value::None } else { unpack(&excerpt(whole, words)) };
        let selected = Subject { grains: read(&needs.grains), pillar: read(&needs.pillar), ..minion };
        assert_eq!(selected.matches(kind, text, delimiter), outcome);

        let stranger = Subject { grains: Value::None, pillar: Value::None, ..minion };
        assert_eq!(stranger.matches(kind, text, delimiter).err().as_ref(), outcome.as_ref().err());
        if let (Kind::Compound(_), Ok(matches)) = (kind, outcome) {
            assert_eq!(minion.matches(kind, &format!("not ( {text} )"), delimiter), Ok::<_, Error>(!matches));
        }
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let words =
        KINDS[..2].iter().flat_map(|(_, text)| text.split(' ')).chain(["G@*:ams", "G@@*@b", "S@10.0.0.0/255.0.0.0"]);
    let whole = KINDS.iter().enumerate().map(|(choice, (_, text))| seed(choice, text));
    whole.chain(words.map(|word| seed(0, word))).collect()
}
