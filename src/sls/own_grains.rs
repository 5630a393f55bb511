//! The grains of the master's host. No minion reports them, so they are those that a few files tell.

use std::path::Path;

use crate::config::{Config, host_name};
use crate::model::pack::Pack;
use crate::model::text::without_bom;
use crate::model::{Arena, Dict, Packed, Value};
use crate::store::disk;
use crate::yaml::{self, Dialect};

/// An `ID` of os-release, with the `os` and `os_family` that states and map files know it by.
const SYSTEMS: [(&str, &str, &str); 12] = [
    ("debian", "Debian", "Debian"),
    ("ubuntu", "Ubuntu", "Debian"),
    ("raspbian", "Raspbian", "Debian"),
    ("rhel", "RedHat", "RedHat"),
    ("fedora", "Fedora", "RedHat"),
    ("rocky", "Rocky", "RedHat"),
    ("almalinux", "AlmaLinux", "RedHat"),
    ("ol", "OEL", "RedHat"),
    ("amzn", "Amazon", "RedHat"),
    ("photon", "VMware Photon OS", "RedHat"),
    ("sles", "SUSE", "Suse"),
    ("suse", "SUSE", "Suse"),
];

/// Packed. The file `grains` beside the configuration comes over what the host tells, and the option over both.
pub fn gather(config: &Config) -> Vec<u8> {
    let arena = Arena::default();
    let grains = of_kernel(&arena);
    let release = ["/etc/os-release", "/usr/lib/os-release"].map(|path| std::fs::read_to_string(path).ok());
    for text in release.into_iter().flatten().take(1) {
        grains.update(of_system(&arena, arena.text(&text)));
    }
    let main = config.opts().get("conf_file").and_then(Packed::str).unwrap_or_default();
    let path = Path::new(main).with_file_name("grains");
    // It belongs to a minion on this host, whose faults must not stop every reaction.
    let written = config.limits.render_budget().run(|| of_file(&arena, &path, config));
    match written.unwrap_or_else(|abort| Err(format!("{}: {abort}", path.display()))) {
        Ok(written) => written.into_iter().for_each(|more| grains.update(more)),
        Err(fault) => tracing::warn!("Reactions and orchestrations go without the static grains: {fault}"),
    }
    let configured = config.opts().get("grains").and_then(|grains| grains.to_value(&arena).as_dict());
    if let Some(more) = configured {
        grains.update(more);
    }
    Value::Dict(grains).packed()
}

fn of_kernel(arena: &Arena) -> &Dict<'_> {
    let host = rustix::system::uname();
    let fqdn = host_name::qualified();
    let [node, kernel, release, machine] =
        [host.nodename(), host.sysname(), host.release(), host.machine()].map(|text| text.to_string_lossy());
    let (short, domain) = fqdn.split_once('.').unwrap_or((&fqdn, ""));
    let names = [("nodename", &*node), ("localhost", &node), ("host", short), ("domain", domain), ("fqdn", &fqdn)];
    let rest = [("kernel", &*kernel), ("kernelrelease", &release), ("cpuarch", &machine)];
    arena.dict(names.into_iter().chain(rest).map(|(name, text)| (name, arena.str(text))))
}

fn of_system<'a>(arena: &'a Arena, os_release: &'a str) -> &'a Dict<'a> {
    let field = |name: &str| {
        let mut values = os_release.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        values.next_back().map(|value| value.trim().trim_matches(['"', '\''])).filter(|value| !value.is_empty())
    };
    let known = |id: &str| SYSTEMS.into_iter().find(|system| system.0 == id);
    let name = field("NAME").unwrap_or("Linux");
    let own = field("ID").and_then(known);
    let os = own.map_or(name.strip_suffix(" Linux").unwrap_or(name), |system| system.1);
    let kin = own.or_else(|| field("ID_LIKE")?.split_whitespace().find_map(known));
    let texts = [
        ("os", Some(os)),
        ("os_family", Some(kin.map_or(os, |system| system.2))),
        ("osfullname", Some(name)),
        ("oscodename", field("VERSION_CODENAME")),
        ("osrelease", field("VERSION_ID")),
    ];
    let grains = arena.dict(texts.into_iter().filter_map(|(name, text)| Some((name, Value::from(text?)))));
    if let Some(release) = field("VERSION_ID") {
        let major = release.split('.').next().unwrap_or(release);
        let label = if ["Debian", "Raspbian", "AlmaLinux"].contains(&os) { os } else { name };
        grains.insert("osfinger", arena.str(format!("{label}-{}", if os == "Ubuntu" { release } else { major })));
        if let Ok(number) = major.parse() {
            _ = grains.insert("osmajorrelease", Value::Int(number));
        }
    }
    grains
}

fn of_file<'a>(arena: &'a Arena, path: &Path, config: &Config) -> Result<Option<&'a Dict<'a>>, String> {
    let content = disk::read(path, config.limits.pillar_file_bytes as u64).map_err(|error| error.to_string())?;
    let (Some(content), name) = (content, path.display()) else { return Ok(None) };
    let text = str::from_utf8(&content).map_err(|_| format!("{name} is not UTF-8; save it as UTF-8"))?;
    let text = arena.text(without_bom(text));
    let grains = yaml::load(arena, text, Dialect::Plain).map_err(|error| {
        format!("{name}:{}: {error}", text.bytes().take(error.offset).filter(|&byte| byte == b'\n').count() + 1)
    })?;
    match grains {
        Value::None | Value::Dict(_) => Ok(grains.as_dict()),
        _ => Err(format!("{name} must map grains to values, but holds a {}", grains.type_name())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_goes_by_its_own_name_and_its_relatives_family() {
        for (os_release, expected) in [
            ("NAME=\"Debian GNU/Linux\"\nID=debian\nVERSION_ID=\"12\"", "Debian Debian Debian-12"),
            ("NAME=Ubuntu\nID=ubuntu\nID_LIKE=debian\nVERSION_ID=\"24.04\"", "Ubuntu Debian Ubuntu-24.04"),
            ("NAME=\"Rocky Linux\"\nID=\"rocky\"\nVERSION_ID=\"9.4\"", "Rocky RedHat Rocky Linux-9"),
            ("NAME=\"CentOS Linux\"\nID=centos\nID_LIKE=\"rhel fedora\"\nVERSION_ID=7", "CentOS RedHat CentOS Linux-7"),
            ("NAME=\"Arch Linux\"\nID=arch", "Arch Arch None"),
        ] {
            let arena = Arena::default();
            let grains = of_system(&arena, os_release);
            let found = ["os", "os_family", "osfinger"].map(|name| Value::from(grains.field(name)).to_string());
            assert_eq!(found.join(" "), expected);
        }
    }
}
