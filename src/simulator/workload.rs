//! The throw-away master's pillar, each minion's grains, and the pillar that they must give.

use crate::model::Packed;
use crate::model::pack::Map;

const ROLES: [&str; 4] = ["web", "db", "queue", "cache"];
/// Real grains take about 3 KB.
const CPU_FLAGS: usize = 250;

const SLS: &str = "\
{%- set role = grains['roles'] | first %}
part@:
  host: {{ grains['id'] | upper }}
  workers: {{ grains['num_cpus'] * 2 + @ }}
  large: {{ salt['grains.get']('memory:total') > 8000 }}
  mounts:
    data: /var/db/{{ role }}
  firewall:
{%- for port in [22, 443, 8000 + @] %}
    - {port: {{ port }}, role: {{ role }}}
{%- endfor %}
";

/// One simulated minion's id and number, from which its grains and pillar follow.
pub struct Profile<'p> {
    pub id: &'p str,
    pub number: usize,
}

/// Names and contents. Every minion gets all `count` SLS files, each through a target of its own.
pub fn pillar_files(count: usize) -> impl Iterator<Item = (String, String)> {
    let entry = |part: usize| match part % 3 {
        0 => format!("  'not other{part}-*':\n    - part{part}\n"),
        1 => format!("  'kernel:(Linux|Other{part})':\n    - match: grain_pcre\n    - part{part}\n"),
        _ => format!("  'G@kernel:Linux and not G@roles:other{part}':\n    - part{part}\n"),
    };
    let top = ("top.sls".into(), format!("base:\n{}", (0..count).map(entry).collect::<String>()));
    (0..count).map(|part| (format!("part{part}.sls"), SLS.replace('@', &part.to_string()))).chain([top])
}

impl Profile<'_> {
    pub fn grains(&self) -> Vec<u8> {
        let flags: Vec<_> = (0..CPU_FLAGS).map(|flag| format!("cpu_flag{flag}")).collect();
        let grains = Map::new().with("id", self.id).with("kernel", "Linux").with("roles", &[self.role()][..]);
        let grains = grains.with("num_cpus", self.cpus()).with("memory", Map::new().with("total", self.memory()));
        grains.with("cpu_flags", &flags[..]).with("saltversioninfo", &[3007_i64, 16][..]).finish()
    }

    /// With no `sls_files`, the tree is somebody else's, and any pillar without errors is right.
    pub fn check(&self, pillar: &[u8], sls_files: Option<usize>) -> Result<(), String> {
        if let Some(errors) = Packed::parse(pillar).ok().and_then(|pillar| pillar.get("_errors")) {
            return Err(format!("a pillar failed: {}", errors.items().find_map(Packed::str).unwrap_or_default()));
        }
        match sls_files {
            Some(count) if pillar != self.expected_pillar(count) => Err("a pillar has the wrong content".into()),
            _ => Ok(()),
        }
    }

    pub fn role(&self) -> &'static str {
        ROLES[self.number % ROLES.len()]
    }

    fn expected_pillar(&self, count: usize) -> Vec<u8> {
        let part = |number: u64| {
            let rules = [22, 443, 8000 + number].map(|port| Map::new().with("port", port).with("role", self.role()));
            let part = Map::new().with("host", self.id.to_uppercase()).with("workers", self.cpus() * 2 + number);
            let mounts = Map::new().with("data", format!("/var/db/{}", self.role()));
            part.with("large", self.memory() > 8000).with("mounts", mounts).with("firewall", &rules[..])
        };
        (0..count as u64)
            .fold(Map::new(), |pillar, number| pillar.with(&format!("part{number}"), part(number)))
            .finish()
    }

    fn cpus(&self) -> u64 {
        2 << (self.number % 3)
    }

    fn memory(&self) -> u64 {
        4000 * (1 + self.number as u64 % 5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_minions_pillar_or_a_failed_one_is_not_taken() {
        let [own, other] = [("a", 0), ("b", 1)].map(|(id, number)| Profile { id, number });
        assert!(own.check(&own.expected_pillar(3), Some(3)).is_ok());
        assert!(own.check(&other.expected_pillar(3), Some(3)).is_err());
        assert!(own.check(&own.expected_pillar(2), Some(3)).is_err());
        assert_eq!(own.check(&Map::new().with("_errors", &["x"][..]).finish(), None), Err("a pillar failed: x".into()));
    }
}
