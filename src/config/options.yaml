# Every option of Salt (3006 to 3008), grouped by what saltern does with it. docs/options.md is made from this table,
# and explains the classes.
#
# A group has either `about`, which is only for that page, or `advice`, which the operator is also told on setting one
# of its options to something other than the default. An option's brackets hold its type, and then its default if the
# master has one. A group `with_python` is supported if a Python with Salt is found or named.

- class: supported
  title: Files, addresses and the process
  about: >-
    See [configuration](configuration.md) and [storage](storage.md).
  options:
    cachedir: [text, "/var/cache/salt/master"]
    conf_file: [text, "/etc/salt/master"]
    config_dir: [text]
    default_include: [text|list, "master.d/*.conf"]
    extension_modules: [any, "/var/cache/salt/master/extmods"]
    id: [text]
    include: [text|list]
    interface: [text, "0.0.0.0"]
    ipv6: [flag, null]
    log_datefmt: [text, "%H:%M:%S"]
    log_datefmt_logfile: [text, "%Y-%m-%d %H:%M:%S"]
    log_dir: [text]
    log_file: [text, "/var/log/salt/master"]
    log_fmt_console: [text, "[%(levelname)-8s] %(message)s"]
    log_fmt_logfile: [text|list, "%(asctime)s,%(msecs)03d [%(name)-17s:%(lineno)-4d][%(levelname)-8s][%(process)d] %(message)s"]
    log_level: [text, "warning"]
    log_level_logfile: [text, null]
    pidfile: [text, "/var/run/salt-master.pid"]
    pki_dir: [text, "/etc/salt/pki/master"]
    publish_port: [number, 4505]
    ret_port: [number, 4506]
    root_dir: [text, "/"]
    saltern: [mapping]
    sock_dir: [text, "/var/run/salt/master"]
    user: [text, "root"]

- class: supported
  title: Syndics
  about: >-
    See [syndics](syndics.md).
  options:
    master_id: [any]
    order_masters: [flag, false]
    syndic_wait: [number, 5]

- class: supported
  title: Keys and signatures
  about: >-
    See [keys and access](keys.md).
  options:
    allow_minion_key_revoke: [flag, true]
    auth_events: [flag, true]
    auth_events_autosign_grains: [list]
    auto_accept: [flag, false]
    autoreject_file: [text]
    autosign_file: [text]
    autosign_grains_dir: [text]
    autosign_timeout: [number]
    drop_messages_signature_fail: [flag, false]
    key_pass: [text, null]
    keysize: [number, 2048]
    master_pubkey_signature: [text, "master_pubkey_signature"]
    master_sign_key_name: [text, "master_sign"]
    master_sign_pubkey: [flag, false]
    master_use_pubkey_signature: [flag, false]
    minion_sign_messages: [flag]
    open_mode: [flag, false]
    permissive_pki_access: [flag, false]
    ping_on_rotate: [flag, false]
    publish_session: [number, 86400]
    publish_signing_algorithm: [text, "PKCS1v15-SHA1"]
    publisher_acl_blacklist: [mapping, {}]
    request_server_ttl: [number, 0]
    require_minion_sign_messages: [flag, false]
    rotate_aes_key: [flag, true]
    sign_pub_messages: [flag, true]
    signing_key_pass: [text, null]
    sudo_acl: [flag, false]
    zmq_filtering: [flag, false]

- class: supported
  title: Pillar
  about: >-
    See [pillar](pillar.md), [templates](templates.md) and [secrets](secrets.md).
  options:
    allow_undefined: [flag]
    decrypt_pillar: [list|mapping, []]
    decrypt_pillar_default: [text, "gpg"]
    decrypt_pillar_delimiter: [text, ":"]
    decrypt_pillar_renderers: [text|list, ["gpg"]]
    env_order: [text|list, []]
    environment: [text]
    exclude_ext_pillar: [text|list]
    ext_pillar: [list, []]
    ext_pillar_first: [flag]
    gpg_decrypt_must_succeed: [flag, true]
    gpg_keydir: [text]
    jinja_env: [mapping, {}]
    jinja_lstrip_blocks: [flag, false]
    jinja_sls_env: [mapping, {}]
    jinja_trim_blocks: [flag, false]
    pillar_includes_override_sls: [flag, false]
    pillar_merge_lists: [flag, false]
    pillar_raise_on_missing: [flag]
    pillar_roots: [mapping, {"base": ["/srv/pillar", "/srv/spm/pillar"]}]
    pillar_safe_render_error: [flag, true]
    pillar_source_merging_strategy: [text, "smart"]
    pillarenv: [text, null]
    pillarenv_from_saltenv: [flag]
    renderer: [text, "jinja|yaml"]
    renderer_blacklist: [text|list, []]
    renderer_whitelist: [text|list, []]
    saltenv: [text, null]

- class: supported
  title: Functions in templates
  about: >-
    These shape `cmd.*` and `http.query`; see [functions](functions.md).
  options:
    backend: [text]
    ca_bundle: [text]
    cmd_safe: [flag]
    http_connect_timeout: [number, 20.0]
    http_request_timeout: [number, 3600.0]
    no_proxy: [list]
    proxy_host: [text]
    proxy_password: [text]
    proxy_port: [number]
    proxy_username: [text]
    verify_ssl: [flag]

- class: supported
  title: Barred modules
  about: >-
    See [configuration](configuration.md#barred-modules).
  options:
    disable_fileservers: [list]
    disable_modules: [list]
    disable_pillars: [list]
    disable_renders: [list]
    disable_runners: [list]
    disable_wheels: [list]
    whitelist_modules: [list]

- class: supported
  title: Refspecs
  advice: >-
    Every refspec follows a force-push, with or without a `+`. Protect the branch on the git server if you relied on
    that.
  options:
    git_pillar_refspecs: [text|list, ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]]
    gitfs_refspecs: [text|list, ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]]

- class: supported
  title: Git
  about: >-
    See [git](git.md). `git_pillar_update_interval` is 60 by default in Salt.
  options:
    git_pillar_base: [text, "master"]
    git_pillar_branch: [text, "master"]
    git_pillar_env: [text, ""]
    git_pillar_fallback: [text, ""]
    git_pillar_includes: [flag, true]
    git_pillar_insecure_auth: [flag, false]
    git_pillar_passphrase: [text, ""]
    git_pillar_password: [text, ""]
    git_pillar_privkey: [text, ""]
    git_pillar_proxy: [text, ""]
    git_pillar_pubkey: [text, ""]
    git_pillar_root: [text, ""]
    git_pillar_ssl_verify: [flag, true]
    git_pillar_update_interval: [number, 300]
    git_pillar_user: [text, ""]
    gitfs_base: [text, "master"]
    gitfs_disable_saltenv_mapping: [flag, false]
    gitfs_fallback: [text, ""]
    gitfs_insecure_auth: [flag, false]
    gitfs_mountpoint: [text, ""]
    gitfs_passphrase: [text, ""]
    gitfs_password: [text, ""]
    gitfs_privkey: [text, ""]
    gitfs_proxy: [text, ""]
    gitfs_pubkey: [text, ""]
    gitfs_ref_types: [text|list, ["branch", "tag", "sha"]]
    gitfs_remotes: [list|mapping, []]
    gitfs_root: [text, ""]
    gitfs_saltenv: [list|mapping, []]
    gitfs_saltenv_blacklist: [text|list, []]
    gitfs_saltenv_whitelist: [text|list, []]
    gitfs_ssl_verify: [flag, true]
    gitfs_update_interval: [number, 60]
    gitfs_user: [text, ""]

- class: supported
  title: The file server
  about: >-
    See [files](files.md).
  options:
    clean_dynamic_modules: [flag, true]
    extmod_blacklist: [mapping, {}]
    extmod_whitelist: [mapping, {}]
    file_buffer_size: [number, 1048576]
    file_ignore_glob: [text|list, []]
    file_ignore_regex: [text|list, []]
    file_recv: [flag, false]
    file_recv_max_size: [number, 100]
    file_roots: [mapping, {"base": ["/srv/salt", "/srv/spm/salt"]}]
    fileserver_backend: [text|list, ["roots"]]
    fileserver_followsymlinks: [flag, true]
    fileserver_ignoresymlinks: [flag, false]
    hash_type: [text, "sha256"]
    minionfs_blacklist: [list, []]
    minionfs_env: [text, "base"]
    minionfs_mountpoint: [text, ""]
    minionfs_whitelist: [list, []]

- class: supported
  title: Options that minions ask for
  about: >-
    Minions fetch these for their state runs.
  options:
    default_top: [text, "base"]
    state_aggregate: [flag|list, false]
    state_auto_order: [flag, true]
    state_events: [flag, false]
    state_top: [text, "top.sls"]
    state_top_saltenv: [text, null]
    top_file_merging_strategy: [text, "merge"]

- class: supported
  title: Jobs, events and caches
  about: >-
    See [commands](commands.md) and [storage](storage.md).
  options:
    enforce_mine_cache: [flag, false]
    gather_job_timeout: [number, 10]
    job_cache: [flag, true]
    keep_jobs: [number, 24]
    keep_jobs_seconds: [number, 86400]
    loop_interval: [number, 60]
    max_event_size: [number, 1048576]
    mine_get: [mapping]
    minion_data_cache: [flag, true]
    minion_data_cache_events: [flag, true]
    nodegroups: [list|mapping, {}]
    presence_events: [flag]
    preserve_minion_cache: [flag, false]
    runner_returns: [flag, true]
    timeout: [number, 5]

- class: supported
  title: Orchestration
  about: >-
    See [orchestration](orchestration.md), which also follows `failhard`, `state_auto_order` and `timeout`.
  options:
    grains: [mapping]
    test: [flag, false]

- class: supported
  title: The reactor and the schedule
  about: >-
    See [the reactor](reactor.md) and [the schedule](schedule.md). Engines other than `reactor` need [Python](python.md).
  options:
    engines: [list, []]
    reactor: [list|text, []]
    reactor_worker_threads: [number, 10]
    schedule: [mapping, {}]

- class: supported
  title: Renders that wait
  about: >-
    At least so many renders may [wait](limits.md#renders-that-wait) at once for a command, a server or Python. The
    default limits allow far more.
  options:
    worker_threads: [number, 5]

- class: supported
  title: Output
  about: >-
    Defaults for the flags of [`master cmd`](commands.md).
  options:
    batch_safe_limit: [number]
    batch_safe_size: [number|text]
    cli_summary: [flag, false]
    color: [flag]
    failhard: [flag, false]
    output: [text]
    output_indent: [number|text]
    show_jid: [flag, false]
    show_timeout: [flag, true]
    state_output: [text, "full"]
    state_output_diff: [flag, false]
    state_output_pct: [flag]
    state_output_profile: [flag, true]
    state_verbose: [flag, true]

- class: supported
  title: Grants
  advice: >-
    A pattern must match a whole name, not only its start, and each function of a job must be granted. End a pattern
    with `.*` if it is meant as a prefix.
  options:
    external_auth: [mapping, {}]
    peer: [mapping, {}]
    peer_run: [mapping]
    publisher_acl: [mapping, {}]

- class: supported
  title: External authentication
  about: >-
    See [access](access.md).
  options:
    auth.ldap.accountattributename: [text]
    auth.ldap.activedirectory: [flag]
    auth.ldap.anonymous: [flag]
    auth.ldap.auth_by_group_membership_only: [flag]
    auth.ldap.basedn: [text]
    auth.ldap.binddn: [text]
    auth.ldap.bindpw: [text]
    auth.ldap.filter: [text]
    auth.ldap.freeipa: [flag]
    auth.ldap.group_basedn: [text]
    auth.ldap.group_filter: [text]
    auth.ldap.groupattribute: [text]
    auth.ldap.groupclass: [text]
    auth.ldap.groupou: [text]
    auth.ldap.no_verify: [flag]
    auth.ldap.persontype: [text]
    auth.ldap.port: [number]
    auth.ldap.scope: [number]
    auth.ldap.server: [text]
    auth.ldap.starttls: [flag]
    auth.ldap.tls: [flag]
    auth.ldap.uri: [text]
    auth.pam.service: [text]
    keep_acl_in_token: [flag, false]
    permissive_acl: [flag, false]
    sharedsecret: [text]
    token_expire: [number, 43200]
    token_expire_user_override: [flag|mapping, false]
    token_file: [text]

- class: supported
  title: The HTTP API
  about: >-
    See [the API](api.md).
  options:
    netapi_enable_clients: [list, []]
    rest_cherrypy: [any]
    rest_timeout: [number]
    rest_tornado: [any]

- class: supported
  title: The protocol's version
  advice: >-
    Versions below 2 are always refused, and a minion that has used version 3 must stay on it. Delete a minion's key
    before you downgrade it.
  options:
    minimum_auth_version: [number, 3]

- class: supported
  title: The number of minions
  advice: >-
    Salt admits one minion more than this. Raise it by one if the fleet is at the limit.
  options:
    max_minions: [number, 0]

- class: supported
  title: Options in pillar
  advice: >-
    The pillar's `master` key holds the options of the configuration, not the values that Salt's process adds to them.
    Test the states that read it.
  options:
    pillar_opts: [flag, false]

- class: harmless
  title: Salt's pillar cache
  advice: >-
    Every request is rendered afresh, so a change shows at once and the commands in templates run each time. Make sure
    that whatever they call can take that.
  options:
    pillar_cache: [flag, false]

- class: harmless
  title: Salt's other caches
  advice: >-
    saltern's own caches are always on and never stale. Nothing needs changing; their sizes are limits under `saltern:`.
  options:
    con_cache: [flag, false]
    fileserver_list_cache_time: [any]
    gpg_cache: [flag, false]
    key_cache: [text, ""]
    memcache_expire_seconds: [number, 0]

- class: harmless
  title: The reactor's queue and cache
  advice: >-
    The reactor's queues are limited by `saltern: reactor_queue_bytes`, and it has no cache to refresh.
  options:
    reactor_refresh_interval: [number, 60]
    reactor_worker_hwm: [number, 10000]

- class: harmless
  title: Workers and queues
  advice: >-
    One process serves all minions, and sizes itself by the number of cores. Nothing needs changing; `saltern:
    render_slots` and the other limits tune it.
  options:
    ipc_write_buffer: [number|text, 0]
    master_async_mworker: [flag, false]
    master_mworker_max_inflight: [number, 0]
    pub_hwm: [number, 1000]
    pub_server_write_queue_size: [number, 10000]
    sock_pool_size: [number, 1]
    worker_pools: [mapping, {}]
    worker_pools_enabled: [flag, true]
    zmq_backlog: [number, 1000]

- class: harmless
  title: Priority and descriptors
  advice: >-
    Set `Nice=` or `LimitNOFILE=` in the service's unit instead.
  options:
    event_publisher_niceness: [number, null]
    event_return_niceness: [number, null]
    fileserver_update_niceness: [number, null]
    maintenance_niceness: [number, null]
    max_open_files: [number, 100000]
    mworker_niceness: [number, null]
    mworker_queue_niceness: [number, null]
    pub_server_niceness: [number, null]
    reactor_niceness: [number, null]
    req_server_niceness: [number, null]

- class: harmless
  title: Git providers
  advice: >-
    The git client is built in, and uses no `~/.ssh/config`, SSH agent or credential helper. A remote that relied on
    those needs `privkey`, or `user` and `password`.
  options:
    git_pillar_provider: [any]
    gitfs_provider: [any]

- class: harmless
  title: Shallow fetches
  advice: >-
    Mirrors hold the whole history. Leave room for it in `cachedir`.
  options:
    git_pillar_depth: [any, 1]
    gitfs_depth: [any, 1]

- class: harmless
  title: Salt's other programs
  about: >-
    `salt-ssh`, `salt-cp`, `salt-syndic` and some of Salt's runners read these for themselves.
  options:
    min_extra_mods: [text, ""]
    regen_thin: [any, false]
    roster: [any]
    roster_defaults: [any]
    roster_dirs: [any]
    roster_file: [any]
    rosters: [any]
    salt_cp_chunk_size: [number, 98304]
    sqlite_queue_dir: [text, "/var/cache/salt/master/queues"]
    ssh_config_file: [text, "~/.ssh/config"]
    ssh_ext_alternatives: [any]
    ssh_identities_only: [flag, false]
    ssh_keepalive: [flag, true]
    ssh_keepalive_count_max: [number, 3]
    ssh_keepalive_interval: [number, 60]
    ssh_list_nodegroups: [mapping, {}]
    ssh_log_file: [text, "/var/log/salt/ssh"]
    ssh_merge_pillar: [flag]
    ssh_minion_opts: [any]
    ssh_options: [any]
    ssh_passwd: [text, ""]
    ssh_port: [text, "22"]
    ssh_pre_flight: [any]
    ssh_priv: [any]
    ssh_priv_passwd: [any, ""]
    ssh_run_pre_flight: [flag]
    ssh_scan_ports: [text, "22"]
    ssh_scan_timeout: [number, 0.01]
    ssh_sudo: [flag, false]
    ssh_sudo_user: [text, ""]
    ssh_timeout: [number, 60]
    ssh_use_home_key: [flag, false]
    ssh_user: [text, "root"]
    syndic_event_forward_timeout: [number, 0.5]
    syndic_failover: [text, "random"]
    syndic_finger: [text]
    syndic_forward_all_events: [flag, false]
    syndic_jid_forward_cache_hwm: [number, 100]
    syndic_log_file: [any, "/var/log/salt/syndic"]
    syndic_master: [text|list, "masterofmasters"]
    syndic_master_port: [any]
    syndic_pidfile: [any, "/var/run/salt-syndic.pid"]
    syndic_retries: [number]
    syndic_user: [any]
    thin_exclude_saltexts: [flag, false]
    thin_extra_mods: [text, ""]
    thin_saltext_allowlist: [list, null]
    thin_saltext_blocklist: [list, []]
    winrepo_branch: [any, "master"]
    winrepo_cachefile: [text, "winrepo.p"]
    winrepo_depth: [any, 1]
    winrepo_dir: [text, "/srv/salt/win/repo"]
    winrepo_dir_ng: [text, "/srv/salt/win/repo-ng"]
    winrepo_fallback: [any, ""]
    winrepo_insecure_auth: [flag, false]
    winrepo_passphrase: [text, ""]
    winrepo_password: [text, ""]
    winrepo_privkey: [text, ""]
    winrepo_provider: [any]
    winrepo_proxy: [text, ""]
    winrepo_pubkey: [text, ""]
    winrepo_refspecs: [list, ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]]
    winrepo_remotes: [list, ["https://github.com/saltstack/salt-winrepo.git"]]
    winrepo_remotes_ng: [list, ["https://github.com/saltstack/salt-winrepo-ng.git"]]
    winrepo_ssl_verify: [flag, true]
    winrepo_user: [text, ""]

- class: harmless
  title: Parts of refused features
  about: >-
    They count only together with an option that is refused.
  options:
    cluster_auto_replace_voters: [flag, false]
    cluster_demote_cooldown: [number, 60.0]
    cluster_encryption_algorithm: [text, "OAEP-SHA1"]
    cluster_isolated_filesystem: [flag, false]
    cluster_key_pass: [text, null]
    cluster_max_log_size: [number, null]
    cluster_max_voters: [number, null]
    cluster_min_voters: [number, 3]
    cluster_peers: [list, []]
    cluster_pki_dir: [text, null]
    cluster_pool_port: [number, 4520]
    cluster_pub_fingerprint: [text, null]
    cluster_secret: [text, null]
    cluster_voter_health_check_interval: [number, 1.0]
    cluster_voter_timeout: [number, 10.0]
    master_tops_first: [flag, false]
    tcp_master_pub_port: [number, 4512]
    tcp_master_publish_pull: [number, 4514]
    tcp_master_pull_port: [number, 4513]
    tcp_master_workers: [number, 4515]

- class: harmless
  title: Salt's internals
  about: >-
    They tune code that saltern does not have.
  options:
    auth_mode: [number, 1]
    cache_sreqs: [flag, true]
    cython_enable: [flag, false]
    enable_fqdns_grains: [flag]
    enable_gpu_grains: [flag, false]
    enable_lspci: [flag]
    file_client: [text, "local"]
    fileserver_interval: [number, 3600]
    fileserver_verify_config: [flag, true]
    git_pillar_disable_saltenv_mapping: [any, false]
    git_pillar_global_lock: [flag, true]
    git_pillar_ref_types: [any, ["branch", "tag", "sha"]]
    git_pillar_verify_config: [flag, true]
    gitfs_global_lock: [flag, true]
    gpg_cache_backend: [text, "disk"]
    gpg_cache_ttl: [number, 86400]
    local: [flag, true]
    log_fmt_jid: [text, "[JID: %(jid)s]"]
    log_fmt_minion_id: [text, "[%(minion_id)s]"]
    maintenance_interval: [number, 3600]
    memcache_debug: [flag, false]
    memcache_full_cleanup: [flag, false]
    memcache_max_items: [number, 1024]
    minionfs_update_interval: [number, 60]
    optimization_order: [list, [0, 1, 2]]
    pillar_cache_backend: [text, "disk"]
    pillar_cache_ttl: [number, 3600]
    pillar_mask_output: [flag, true]
    pillar_version: [number, 2]
    request_server_aes_session: [number, 0]
    roots_update_interval: [number, 60]
    search: [text, ""]
    verify_env: [flag, true]
    zmq_monitor: [any, false]

- class: harmless
  title: Salt's PAM helper
  advice: >-
    PAM is reached through `saltern: pam_helper`.
  options:
    auth.pam.python: [text]

- class: ignored
  title: Other stores of tokens
  advice: >-
    Tokens are kept under `cachedir`.
  options:
    auth.ldap.minion_stripdomains: [list]
    eauth_tokens: [text, "localfs"]
    eauth_tokens.cache_driver: [text, null]
    eauth_tokens.cluster_id: [text, null]

- class: harmless
  title: The process of salt-api
  about: >-
    The daemon serves the API itself, with its own log and pid file, and has no `ssh` client.
  options:
    api_logfile: [any]
    api_pidfile: [any]
    netapi_allow_raw_shell: [flag, false]

- class: ignored
  title: Thorium and other processes
  advice: >-
    Move the work to a reaction, to the schedule, or to an engine.
  options:
    ext_processes: [any]
    thorium_interval: [any, 0.5]
    thorium_roots: [any, {"base": ["/srv/thorium"]}]
    thorium_top: [text, "top.sls"]
    thoriumenv: [text, null]

- class: ignored
  title: The job cache that minions write
  advice: >-
    Use `master_job_cache` instead.
  options:
    ext_job_cache: [text, ""]

- class: ignored
  title: Returners
  with_python: true
  advice: >-
    Without `saltern: python`, jobs are kept only in `cachedir/jobs`, and events nowhere.
  options:
    archive_jobs: [flag, false]
    event_return: [text|list, ""]
    event_return_blacklist: [list, []]
    event_return_queue: [number, 0]
    event_return_queue_max_seconds: [number]
    event_return_whitelist: [list, []]
    job_cache_store_endtime: [flag, false]
    master_job_cache: [text, "local_cache"]

- class: ignored
  title: A site's own Python
  with_python: true
  advice: >-
    Without `saltern: python`, a pillar or a runner that needs such code fails with an error.
  options:
    auth_dirs: [any]
    azurefs_update_interval: [number, 60]
    django_auth_path: [text, ""]
    django_auth_settings: [text, ""]
    engines_dirs: [any]
    features: [mapping, {}]
    fileserver_dirs: [list]
    hgfs_base: [text, "default"]
    hgfs_branch_method: [text, "branches"]
    hgfs_mountpoint: [text, ""]
    hgfs_remotes: [list, []]
    hgfs_root: [text, ""]
    hgfs_saltenv_blacklist: [list, []]
    hgfs_saltenv_whitelist: [list, []]
    hgfs_update_interval: [number, 60]
    module_dirs: [list, []]
    pillar_dirs: [any]
    queue_dirs: [list, []]
    render_dirs: [list]
    returner_dirs: [list]
    runner_dirs: [list, []]
    s3fs_update_interval: [number, 60]
    svnfs_branches: [text, "branches"]
    svnfs_mountpoint: [text, ""]
    svnfs_remotes: [list, []]
    svnfs_root: [text, ""]
    svnfs_saltenv_blacklist: [list, []]
    svnfs_saltenv_whitelist: [list, []]
    svnfs_tags: [text, "tags"]
    svnfs_trunk: [text, "trunk"]
    svnfs_update_interval: [number, 60]
    top_dirs: [list]
    utils_dirs: [list, []]

- class: ignored
  title: Outputters and wheel functions of a site's own
  advice: >-
    Only Salt's own `salt` and `salt-run` load them.
  options:
    outputter_dirs: [list, []]
    wheel_dirs: [any]

- class: ignored
  title: The log
  advice: >-
    The log has one file and one level for it. Rotate it with logrotate.
  options:
    key_logfile: [text, "/var/log/salt/key"]
    log_granular_levels: [mapping, {}]
    log_rotate_backup_count: [number, 0]
    log_rotate_max_bytes: [number, 0]

- class: ignored
  title: Statistics
  advice: >-
    Use `saltern: metrics` instead.
  options:
    master_stats: [flag, false]
    master_stats_event_iter: [number, 60]
    metrics: [mapping, {"enabled": false, "exporter": "otlp-http", "endpoint": "", "service_name": "", "resource_attributes": {}, "insecure": true, "headers": {}, "export_interval_seconds": 60, "prometheus": {"host": "127.0.0.1", "port": 9464}, "histogram_boundaries": {"salt.job.duration": [1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000], "salt.minion.exec.duration": [1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000], "salt.master.requests.duration": [1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000]}}]
    tracing: [mapping, {"enabled": false, "exporter": "otlp-http", "endpoint": "", "service_name": "", "sampler": "parent_based", "sampler_arg": 1.0, "resource_attributes": {}, "insecure": true, "headers": {}}]

- class: ignored
  title: On-demand pillar
  advice: >-
    A minion cannot name a source of its own: `pillar.ext` fails. Put the source in `ext_pillar`.
  options:
    on_demand_ext_pillar: [list, ["libvirt", "virtkey"]]
    pass_to_ext_pillars: [text|list]

- class: ignored
  title: Parts of other transports
  advice: >-
    Minions are served over ZeroMQ with msgpack, and the event bus is on the sockets in `sock_dir`. Remove it: with
    `ipc_mode: tcp`, Salt's own tools look for the bus elsewhere.
  options:
    cluster_mode: [flag, false]
    ipc_mode: [text, "ipc"]
    serial: [text, "msgpack"]
    ssl: [flag|mapping, null]

- class: ignored
  title: Old names
  advice: >-
    Salt ignores it too. The names are now `publisher_acl`, `publisher_acl_blacklist`, `gitfs_saltenv_whitelist` and
    `gitfs_saltenv_blacklist`.
  options:
    client_acl: [any]
    client_acl_blacklist: [any]
    gitfs_env_blacklist: [any]
    gitfs_env_whitelist: [any]

- class: ignored
  title: Other features
  advice: >-
    Minions are served correctly without it. Remove it, unless Salt's own tools need it.
  options:
    append_domain: [any]
    auth.enable_expanded_auth_matching: [any]
    auth_events_pend_autosign_grains: [any, false]
    client_acl_verify: [flag, true]
    color_theme: [any]
    detect_remote_minions: [flag, false]
    disable_aes_with_tls: [flag, false]
    discovery: [flag|mapping, false]
    dummy_pub: [any, false]
    enable_ssh_minions: [flag, false]
    event_match_type: [text, "startswith"]
    fileserver_events: [any]
    force_color: [any]
    http_max_body: [number, 107374182400]
    lock_saltenv: [flag, false]
    master_roots: [mapping, {"base": ["/srv/salt-master"]}]
    pass_dir: [text, ""]
    pass_gnupghome: [text, ""]
    pass_strict_fetch: [flag, false]
    pass_variable_prefix: [text, ""]
    pillar.cache_driver: [text, null]
    publish_drain_timeout: [number, 60.0]
    publish_timeout: [any, 30]
    range_server: [text, "range:80"]
    remote_minions_port: [number, 22]
    state_compress_ids: [flag]
    state_max_parallel: [number, 0]
    state_output_exclude: [any]
    state_output_terse: [any]
    state_tabular: [any]
    strip_colors: [any]
    tcp_keepalive: [flag, true]
    tcp_keepalive_cnt: [number, -1]
    tcp_keepalive_idle: [number, 300]
    tcp_keepalive_intvl: [number, -1]
    unique_jid: [flag, false]
    use_os_truststore: [flag, false]
    zmq_heartbeat_ivl: [any]
    zmq_heartbeat_timeout: [any]

- class: ignored
  title: Options of minions
  advice: >-
    It is an option of minions, so only templates see it. Move it to their configuration if it is meant for them.
  options:
    acceptance_wait_time: [number]
    acceptance_wait_time_max: [number]
    add_proxymodule_to_opts: [flag]
    always_verify_signature: [flag]
    append_minionid_config_dirs: [list]
    auth_retries: [number]
    auth_safemode: [flag]
    auth_timeout: [number]
    auth_tries: [number]
    autoload_dynamic_modules: [flag]
    backup_mode: [text]
    beacons_before_connect: [flag]
    bootstrap_delay: [number]
    cache_jobs: [flag]
    cmd_blacklist_glob: [any]
    cmd_whitelist_glob: [any]
    disable_returners: [list]
    disabled_requisites: [text|list]
    enable_legacy_startup_events: [flag]
    enable_zip_modules: [flag]
    encryption_algorithm: [text]
    global_state_conditions: [mapping]
    grains_blacklist: [list]
    grains_dirs: [list]
    grains_refresh_every: [number]
    grains_refresh_pre_exec: [flag]
    id_function: [text|mapping]
    master: [text|list]
    master_alive_interval: [number]
    master_failback: [flag]
    master_failback_interval: [number]
    master_finger: [text]
    master_port: [number|text]
    master_shuffle: [flag]
    master_tries: [number]
    master_type: [text]
    master_uri_format: [text]
    mine_enabled: [flag]
    mine_interval: [number]
    mine_return_job: [flag]
    minion_id_caching: [flag]
    minion_id_lowercase: [flag]
    minion_id_remove_domain: [flag|text]
    minion_jid_queue_hwm: [number]
    minion_memory_headroom: [number|text]
    minion_memory_max: [number|text]
    minion_restart_command: [list]
    modules_max_memory: [number]
    multifunc_ordered: [flag]
    multiprocessing: [flag]
    password: [text]
    ping_interval: [number]
    process_count_max: [number]
    providers: [mapping]
    proxy_always_alive: [flag]
    proxy_deep_merge_pillar_in_opts: [flag]
    proxy_keep_alive: [flag]
    proxy_keep_alive_interval: [number]
    proxy_merge_grains_in_module: [flag]
    proxy_merge_pillar_in_opts: [flag]
    proxy_merge_pillar_in_opts_strategy: [text]
    proxy_mines_pillar: [flag]
    pub_ret: [flag]
    random_master: [flag]
    random_reauth_delay: [number]
    random_startup_delay: [number]
    recon_default: [number]
    recon_max: [number]
    recon_randomize: [flag]
    rejected_retry: [flag]
    request_channel_timeout: [number]
    request_channel_tries: [number]
    resolve_dns_fallback: [flag]
    resource_pillar_key: [text]
    retry_dns: [number]
    retry_dns_count: [number]
    return: [text|list]
    return_retry_timer: [number]
    return_retry_timer_max: [number]
    return_retry_tries: [number]
    saltpip_allow_find_links: [flag]
    saltpip_disable_pip_version_check: [flag]
    saltpip_no_deps: [flag]
    saltpip_no_index: [flag]
    saltpip_use_pythonpath: [flag]
    scheduler_before_connect: [flag]
    signing_algorithm: [text]
    sls_list: [list]
    snapper_states: [flag]
    snapper_states_config: [text]
    source_address: [text]
    source_interface_name: [text]
    source_publish_port: [number|text]
    source_ret_port: [number|text]
    startup_states: [text]
    state_queue: [flag|number]
    states_dirs: [list]
    sudo_user: [text]
    tcp_authentication_retries: [number]
    tcp_pub_port: [number]
    tcp_pull_port: [number]
    tcp_reconnect_backoff: [number]
    top_file: [text]
    update_restart_services: [list]
    update_url: [flag|text]
    use_master_when_local: [flag]
    username: [text]
    verify_master_pubkey_sign: [flag]
    whitelist_state_modules: [list]
    winrepo_cache_expire_max: [number]
    winrepo_cache_expire_min: [number]
    winrepo_installer_cache_expire: [number]
    winrepo_source_dir: [text]

- class: refused
  title: Rights from a module
  with_python: true
  advice: >-
    Without Python, users would have other rights than under Salt.
  options:
    eauth_acl_module: [text, ""]

- class: refused
  title: Transports
  advice: >-
    Minions are served only over ZeroMQ, not over tcp, ws or TLS. Move the master and its minions to Salt's default
    first.
  options:
    transport: [text, "zeromq"]
    transport_opts: [mapping]

- class: refused
  title: Clusters
  advice: >-
    saltern cannot join a cluster of Salt masters. Take this host out of the cluster first, or keep Salt on it.
  options:
    cluster_id: [text, null]

- class: refused
  title: FIPS
  advice: >-
    saltern's cryptography is not a validated module. Keep Salt if you need one.
  options:
    fips_mode: [flag, false]

- class: refused
  title: Other stores
  advice: >-
    Keys, grains and the mine are read only from Salt's files, so those in another store would seem to be gone. Run Salt
    on the default until the minions have filled it.
  options:
    cache: [text, "localfs"]
    keys.cache_driver: [text, "localfs_key"]

- class: refused
  title: Other sources of states
  with_python: true
  advice: >-
    Without `saltern: python`, minions would get other states than from Salt.
  options:
    master_tops: [mapping, {}]

- class: refused
  title: The old YAML loader
  advice: >-
    Minions would get other states or pillar than from Salt. Make your files work without it, and then remove it.
  options:
    use_yamlloader_old: [any]
