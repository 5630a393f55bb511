//! The throw-away master's pillar, each minion's grains, the pillar that they must give, and a highstate's return.

use super::Plan;
use crate::model::Packed;
use crate::model::pack::{Map, Pack, Verbatim, array_header};
use crate::model::text::hex;

const ROLES: [&str; 4] = ["web", "db", "queue", "cache"];
/// With these, the grains of a small machine take about 3 KB.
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

const HOSTS_SLS: &str = "\
hosts:
{%- for number in range(@) %}
  node{{ number }}:
    address: 10.{{ number // 62500 }}.{{ number // 250 % 250 }}.{{ number % 250 }}
    rack: {{ number // 40 }}
    kernel: {{ grains['kernel'] }}
    aliases: [node{{ number }}.example.net]
{%- endfor %}
";

/// The bulk of the data, which is the same for all minions and so is packed once.
pub struct Workload {
    /// `None` if the pillar tree is somebody else's.
    sls_files: Option<usize>,
    cpu_flags: Vec<u8>,
    interfaces: Entries,
    users: Entries,
    hosts: Entries,
    states: Entries,
}

/// One simulated minion's id and number, from which its grains and pillar follow.
pub struct Profile<'p> {
    pub id: &'p str,
    pub number: usize,
    pub workload: &'p Workload,
}

/// A packed map, and the number of its entries.
struct Entries {
    packed: Vec<u8>,
    count: usize,
}

impl Workload {
    pub fn new(plan: &Plan) -> Self {
        let cpu_flags = Vec::from_iter((0..CPU_FLAGS).map(|flag| format!("cpu_flag{flag}"))).packed();
        Workload {
            sls_files: plan.master.is_none().then_some(plan.sls_files),
            interfaces: Entries::filling(plan.grains_bytes.saturating_sub(cpu_flags.len()), interface),
            users: Entries::filling(plan.pillar_bytes / 2, user),
            hosts: Entries::filling(plan.pillar_bytes / 2, host),
            states: Entries::filling(plan.return_bytes, state),
            cpu_flags,
        }
    }

    /// Names and contents. Every minion gets each small SLS file through a target of its own, and the two large ones.
    pub fn pillar_files(&self) -> Vec<(String, String)> {
        let mut top = String::from("base:\n");
        let mut files = Vec::new();
        for part in 0..self.sls_files.unwrap_or(0) {
            top += &match part % 3 {
                0 => format!("  'not other{part}-*':\n    - part{part}\n"),
                1 => format!("  'kernel:(Linux|Other{part})':\n    - match: grain_pcre\n    - part{part}\n"),
                _ => format!("  'G@kernel:Linux and not G@roles:other{part}':\n    - part{part}\n"),
            };
            files.push((format!("part{part}.sls"), SLS.replace('@', &part.to_string())));
        }
        if self.users.count > 0 {
            top += "  '*':\n    - users\n    - hosts\n";
            let users: String = (0..self.users.count).map(user_as_yaml).collect();
            files.push(("users.sls".into(), format!("users:\n{users}")));
            files.push(("hosts.sls".into(), HOSTS_SLS.replace('@', &self.hosts.count.to_string())));
        }
        files.push(("top.sls".into(), top));
        files
    }

    /// Packed.
    pub fn highstate(&self) -> &[u8] {
        &self.states.packed
    }
}

impl Profile<'_> {
    pub fn grains(&self) -> Vec<u8> {
        let Workload { cpu_flags, interfaces, .. } = self.workload;
        let grains = Map::new().with("id", self.id).with("kernel", "Linux").with("roles", &[self.role()][..]);
        let grains = grains.with("num_cpus", self.cpus()).with("memory", Map::new().with("total", self.memory()));
        let grains = grains.with("cpu_flags", Verbatim(cpu_flags)).with("ip_interfaces", Verbatim(&interfaces.packed));
        grains.with("saltversioninfo", &[3007_i64, 16][..]).finish()
    }

    /// If the tree is somebody else's, any pillar without errors is right.
    pub fn check(&self, pillar: &[u8]) -> Result<(), String> {
        if self.workload.sls_files.is_some_and(|count| pillar == self.expected_pillar(count)) {
            return Ok(());
        }
        match Packed::parse(pillar).ok().and_then(|pillar| pillar.get("_errors")) {
            Some(errors) => {
                Err(format!("a pillar failed: {}", errors.items().find_map(Packed::str).unwrap_or_default()))
            }
            None if self.workload.sls_files.is_some() => Err("a pillar has the wrong content".into()),
            None => Ok(()),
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
        let mut pillar = Map::new();
        for number in 0..count as u64 {
            pillar = pillar.with(&format!("part{number}"), part(number));
        }
        let Workload { users, hosts, .. } = self.workload;
        if users.count > 0 {
            pillar = pillar.with("users", Verbatim(&users.packed)).with("hosts", Verbatim(&hosts.packed));
        }
        pillar.finish()
    }

    fn cpus(&self) -> u64 {
        2 << (self.number % 3)
    }

    fn memory(&self) -> u64 {
        4000 * (1 + self.number as u64 % 5)
    }
}

impl Entries {
    /// As many as it takes to reach `bytes`. `entry` gives the key and the packed value of each.
    fn filling(bytes: usize, entry: fn(usize) -> (String, Vec<u8>)) -> Self {
        let mut map = Map::new();
        let mut count = 0;
        let mut filled = 0;
        while filled < bytes {
            let (key, value) = entry(count);
            filled += key.packed().len() + value.len();
            map = map.with(&key, Verbatim(&value));
            count += 1;
        }
        Entries { packed: map.finish(), count }
    }
}

/// As a host of containers has hundreds of.
fn interface(number: usize) -> (String, Vec<u8>) {
    let mut addresses = Vec::new();
    array_header(&mut addresses, 2);
    address(number).pack(&mut addresses);
    format!("fe80::{number:x}:1").pack(&mut addresses);
    (format!("veth{number:07x}"), addresses)
}

fn user(number: usize) -> (String, Vec<u8>) {
    let user = Map::new().with("uid", 2000 + number as u64).with("shell", "/bin/bash");
    let user = user.with("groups", &["staff", "docker"][..]).with("key", format!("ssh-ed25519 {}", digest(number)));
    (format!("user{number}"), user.finish())
}

fn user_as_yaml(number: usize) -> String {
    let uid = 2000 + number;
    let key = digest(number);
    format!(
        "  user{number}:\n    uid: {uid}\n    shell: /bin/bash\n    groups:\n      - staff\n      - docker\n    \
         key: ssh-ed25519 {key}\n"
    )
}

fn host(number: usize) -> (String, Vec<u8>) {
    let host = Map::new().with("address", address(number)).with("rack", number as u64 / 40).with("kernel", "Linux");
    (format!("node{number}"), host.with("aliases", &[format!("node{number}.example.net")][..]).finish())
}

/// What `file.managed` returns for a file that needs no change.
fn state(number: usize) -> (String, Vec<u8>) {
    let id = format!("app-config-{number}");
    let name = format!("/etc/app/conf.d/part-{number:05}-{}.conf", &digest(number)[..8]);
    let result = Map::new()
        .with("changes", Map::new())
        .with("comment", format!("File {name} is in the correct state"))
        .with("name", &name)
        .with("result", true)
        .with("__sls__", format!("app.config.part{}", number % 40))
        .with("__run_num__", number as u64)
        .with("start_time", format!("06:{:02}:{:02}.{:06}", number / 60 % 60, number % 60, number * 7919 % 999_999))
        .with("duration", number as f64 * 1.37 % 50.0)
        .with("__id__", &id);
    (format!("file_|-{id}_|-{name}_|-managed"), result.finish())
}

fn address(number: usize) -> String {
    format!("10.{}.{}.{}", number / 62_500, number / 250 % 250, number % 250)
}

fn digest(number: usize) -> String {
    hex(&openssl::sha::sha256(&number.to_le_bytes()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn workload() -> Workload {
        Workload::new(&Plan {
            minions: 2,
            sls_files: 3,
            grains_bytes: 30_000,
            pillar_bytes: 100_000,
            return_bytes: 245_000,
            master: None,
            restarts: false,
            linger: Duration::ZERO,
            time_limit: Duration::ZERO,
        })
    }

    #[test]
    fn another_minions_pillar_or_a_failed_one_is_not_taken() {
        let workload = &workload();
        let [own, other] = [("a", 0), ("b", 1)].map(|(id, number)| Profile { id, number, workload });
        assert!(own.check(&own.expected_pillar(3)).is_ok());
        assert!(own.check(&other.expected_pillar(3)).is_err());
        assert!(own.check(&own.expected_pillar(2)).is_err());
        assert_eq!(own.check(&Map::new().with("_errors", &["x"][..]).finish()), Err("a pillar failed: x".into()));
    }

    #[test]
    fn the_sizes_are_those_asked_for() {
        let workload = &workload();
        let profile = Profile { id: "a", number: 0, workload };
        let sizes = [profile.grains().len(), profile.expected_pillar(0).len(), workload.highstate().len()];
        assert_eq!(sizes.map(|bytes| bytes / 1000), [30, 100, 245]);
    }
}
