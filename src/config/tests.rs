use std::fs;

use super::*;

/// Writes the files, of which one is `master`, into `folder` and loads them.
pub fn load(folder: &Path, files: &[(&str, &str)]) -> Result<Config, Errors> {
    for (name, text) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("@ROOT@", folder.to_str().unwrap())).unwrap();
    }
    Config::load(Some(folder))
}

fn faults(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let prefix = format!("{}/", folder.path().display());
    load(folder.path(), files).err().unwrap().0.iter().map(|fault| fault.to_string().replace(&prefix, "")).collect()
}

fn warnings_of(config: &Config) -> Vec<String> {
    config.warnings.iter().map(Diagnostic::to_string).collect()
}

#[test]
fn included_files_merge_with_each_other_and_replace_the_main_files_keys() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("master", "\u{feff}root_dir: /top\r\ninclude: more\r\nret_port: 1\r\nenv_order: [main]\r\n"),
        ("master.d/a.conf", "env_order: [a]\nret_port: 2\n"),
        ("master.d/b.conf", "env_order:\t[b]\n"),
        ("master.d/empty.conf", ""),
        ("master.d/.hidden.conf", "{broken"),
        ("more", "ret_port: 3"),
    ];
    let config = load(folder.path(), &files).unwrap();
    assert_eq!((config.ret_port, config.pillar.env_order), (3, vec!["a".to_owned(), "b".to_owned()]));
    assert_eq!(config.pki_dir, Path::new("/top/etc/salt/pki/master"));
    assert_eq!((config.files_read.len(), config.warnings.len()), (5, 0));
}

#[test]
fn every_fault_is_reported_with_its_file_and_line() {
    let main =
        "ret_port: high\ntransport: tcp\nsaltern:\n  render_second: 1\nworker_threads: [3]\nstate_events: sure\n";
    let found = faults(&[("master", main), ("master.d/a.conf", "a: 1\na: 2\n")]);
    let expected = [
        "master:1: ret_port must be a whole number from 1 to 65535",
        "master:2: transport is supported only with its default, zeromq",
        "master:4: saltern: render_second is not a supported option; did you mean 'render_seconds'?",
        "master:5: worker_threads must be a number",
        "master:6: state_events must be true or false",
        "master.d/a.conf:2: the key 'a' is set twice",
    ];
    assert_eq!(found.iter().map(|fault| fault.split(". ").next().unwrap()).collect::<Vec<_>>(), expected);
}

#[test]
fn options_without_effect_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let main = "saltern: {python: false}\nopen_mode: false\nqueue_dirs: [x]\nsafe_pillar_render_error: false\n";
    let warnings = warnings_of(&load(folder.path(), &[("master", main)]).unwrap());
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].contains("master:3: queue_dirs is not supported without `saltern: python` and has no effect"));
    assert!(warnings[1].ends_with("did you mean 'pillar_safe_render_error'?"));
}

#[test]
fn a_wrong_value_that_does_no_harm_is_only_warned_about() {
    let folder = tempfile::tempdir().unwrap();
    let lines = [
        "worker_threads: many",
        "winrepo_remotes: one",
        "gitfs_ssl_verify: 'False'",
        "log_level: verbose",
        "state_output: short",
        "state_verbose: 'False'",
        "output_indent: wide",
        "pillar_merge_lists: 'True'",
    ];
    let config = load(folder.path(), &[("master", &lines.join("\n"))]).unwrap();
    assert_eq!(config.warnings.len(), lines.len(), "{:?}", config.warnings);
    for (index, (warning, line)) in warnings_of(&config).iter().zip(lines).enumerate() {
        let name = line.split(':').next().unwrap();
        assert!(warning.contains(&format!("master:{}: {name} must be ", index + 1)), "{warning}");
    }
    assert_eq!((config.log_level, config.display.states.output), ("warning", "full"));
    assert_eq!(faults(&[("master", "file_recv: 'False'")]), ["master:1: file_recv must be true or false"]);
}

#[test]
fn an_include_cycle_is_a_fault() {
    assert_eq!(
        faults(&[("master", "include: a"), ("a", "include: master")]),
        ["a:1: includes master, which includes it"]
    );
}

#[test]
fn roots_that_are_no_mapping_of_lists_serve_what_salt_serves() {
    let folder = tempfile::tempdir().unwrap();
    let config = load(folder.path(), &[("master", "file_roots:\npillar_roots:\n  base: /srv/secrets\n")]).unwrap();
    assert_eq!(config.file_roots.by_env, [("base".to_owned(), vec![PathBuf::from("/srv/salt")])]);
    assert_eq!(config.pillar.roots.by_env, [("base".to_owned(), vec![])]);
    assert!(warnings_of(&config)[1].contains("master:3: pillar_roots: base must be a list"), "{:?}", config.warnings);
    assert!(faults(&[("master", "file_roots: [/srv/x]")])[0].starts_with("master:1: file_roots must be a mapping"));
}

#[test]
fn a_fault_in_a_remote_does_not_show_its_password() {
    let found =
        faults(&[("master", "ext_pillar:\n- git:\n  - main https://ada:hunter2@git.invalid/p:\n    - rot: x\n")]);
    let expected =
        "master:4: ext_pillar: git: https://git.invalid/p: rot is not a supported option; did you mean 'root'?";
    assert_eq!(found, [expected]);
}

const STAND_IN: (&str, &str) = ("master", "saltern:\n  salt_config: salt/master\n  render_seconds: 7\n");

#[test]
fn salt_config_makes_salts_file_the_main_one_and_our_settings_combine() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        STAND_IN,
        ("master.d/ours.conf", "saltern: {git_fetches: 9}"),
        ("salt/master", "include: more\nsaltern: {render_seconds: 1, heal_pillar: false}"),
        ("salt/master.d/port.conf", "ret_port: 1\nsaltern: {runner_slots: 3}"),
        ("salt/more", "publish_port: 2"),
    ];
    let config = load(folder.path(), &files).unwrap();
    assert_eq!((config.ret_port, config.publish_port, config.heal_pillar), (1, 2, false));
    assert_eq!(
        [config.limits.render_seconds.as_secs() as usize, config.limits.git_fetches, config.limits.runner_slots],
        [7, 9, 3]
    );
    assert_eq!(config.pillar.gpg_keydir, folder.path().join("salt/gpgkeys"));
    assert_eq!(config.opts().get("conf_file").unwrap().str(), folder.path().join("salt/master").to_str());
    assert_eq!(config.files_read, files.map(|(name, _)| folder.path().join(name)));
    assert_eq!(config.warnings, []);
}

#[test]
fn salt_config_counts_if_the_file_or_its_folder_exists() {
    let folder = tempfile::tempdir().unwrap();
    let alone = load(folder.path(), &[STAND_IN]).unwrap();
    assert_eq!(alone.pillar.gpg_keydir, folder.path().join("gpgkeys"));
    assert!(
        warnings_of(&alone).concat().contains("master:2: saltern: salt_config names 'salt/master', which is not there")
    );
    assert_eq!(load(folder.path(), &[("salt/master.d/a.conf", "ret_port: 1")]).unwrap().ret_port, 1);
    let itself = [("master", "saltern: {salt_config: '@ROOT@/master'}\nret_port: 2")];
    assert_eq!(load(folder.path(), &itself).unwrap().ret_port, 2);
}

#[test]
fn a_salt_option_beside_salt_config_is_a_fault() {
    let own = ("master", "saltern: {salt_config: salt}\nret_port: 1\n");
    let found = faults(&[own, ("master.d/a.conf", "\n\nuser: salt"), ("salt/master", "timeout: soon")]);
    let starts =
        ["master:2: ret_port must be in salt/master", "master.d/a.conf:3: user must", "salt/master:1: timeout"];
    assert!(found.len() == 3 && found.iter().zip(starts).all(|(fault, start)| fault.starts_with(start)), "{found:?}");
}

#[test]
fn the_signature_file_may_have_the_name_that_salt_3008_gives_it() {
    let folder = tempfile::tempdir().unwrap();
    let name = |file| {
        let files = [("master", "{id: hub, pki_dir: '@ROOT@'}"), (file, "")];
        load(folder.path(), &files).unwrap().keys.master_pubkey_signature
    };
    assert_eq!(name("other"), "master_pubkey_signature");
    assert_eq!(name("hub_pubkey_signature"), "hub_pubkey_signature");
    assert_eq!(name("master_pubkey_signature"), "master_pubkey_signature");
}

#[test]
fn refspecs_are_inherited_renamed_and_checked() {
    let folder = tempfile::tempdir().unwrap();
    let main = "git_pillar_refspecs: 'main:refs/remotes/origin/live, +refs/notes/*:refs/notes/*'\n";
    let config = load(folder.path(), &[("master", &format!("{main}ext_pillar: [git: [live /srv/pillar]]"))]).unwrap();
    let targets = |name| config.git_remotes()[0].refspecs.targets(name).collect::<Vec<_>>().concat();
    assert_eq!(
        ["refs/heads/main", "refs/heads/mainline", "refs/notes/a"].map(targets),
        ["refs/remotes/origin/live", "", ""]
    );
    assert!(warnings_of(&config).concat().contains("git_pillar_refspecs has the target 'refs/notes/*'"));
    for bad in ["[]", "refs/heads/*", "^refs/heads/old", "'refs/heads/*:refs/tags/one'"] {
        let found =
            faults(&[("master", &format!("ext_pillar:\n- git:\n  - live /srv/pillar:\n    - refspecs: {bad}"))]);
        assert!(found.concat().contains("/srv/pillar: refspecs must be a list of refspecs"), "{bad}: {found:?}");
    }
}

#[test]
fn a_mistyped_remote_is_refused_without_its_password() {
    let with_option = |option| format!("ext_pillar:\n- git:\n  - master https://host/a:\n    - {option}\n");
    for (text, cause) in [
        (with_option("password:hunter2"), "password needs ': '"),
        (with_option("password: hunter2"), "master:4: ext_pillar: git: https://host/a: password needs a user"),
        (with_option("{user: ann, password: hunter2}").replace("https", "http"), "or set insecure_auth"),
        (with_option("pasword=hunter2"), "did you mean 'password'?"),
        ("ext_pillar:\n- git:\n  - https://ann:hunter2@host/a master\n".into(), "not 'BRANCH URL'"),
        ("ext_pillar:\n- git:\n  - https://ann:my hunter2@host/a\n".into(), "not 'BRANCH URL'"),
    ] {
        let found = faults(&[("master", &text)]).concat();
        assert!(found.contains(cause) && !found.contains("hunter2"), "{found}");
    }
}

#[test]
fn what_salt_runs_without_draws_a_warning_and_is_left_out() {
    let cases = [
        ("peer: true", "grants nothing"),
        ("ipc_mode: tcp", "has no effect"),
        ("timeout:", "It counts as 5"),
        ("gitfs_update_interval: 0\nfileserver_backend: [git]\ngitfs_remotes: [/srv/git]", "It counts as 60"),
        ("publisher_acl: {ann: ['(']}", "grants nothing"),
        ("publisher_acl_blacklist: {user: [ann]}", "did you mean 'users'? As in Salt, it has no effect"),
        ("external_auth: {sharedsecret: {ann: ['.*']}}", "Nobody can log in through it"),
        ("rest_cherrypy: {port: 8000}", "This API is not served"),
        ("schedule: {both: {function: test.arg, hours: 1, once: '2030-01-01T00:00:00'}}", "The job does not run"),
        ("nodegroups: {web: {a: b}}", "To use this group is an error"),
        ("ext_pillar: [git: [master https://host/pillar root=pillar]]", "serves nothing from the remote"),
        ("fileserver_backend: [minion]", "file_recv is off"),
        ("disable_modules: [cmd]", "write 'cmdmod'"),
    ];
    for (text, outcome) in cases {
        let folder = tempfile::tempdir().unwrap();
        let config = load(folder.path(), &[("master", text)]).unwrap_or_else(|faults| panic!("{text}: {faults}"));
        assert!(warnings_of(&config).concat().contains(outcome), "{text}: {:?}", config.warnings);
        assert!(
            config.api.endpoints.is_empty() && config.schedule.is_empty() && config.pillar.git_remotes().is_empty()
        );
        assert!(config.external_auth.backends.is_empty() && config.nodegroups.is_empty());
    }
    let unsupported = "schedule: {job: {function: test.arg, hours: 1, skip_function: test.true}}";
    assert_eq!(faults(&[("master", unsupported)]), ["master:1: schedule: job: skip_function is not supported"]);
}
