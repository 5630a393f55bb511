"""Joins two sites with a stock `salt-syndic`."""

import json

from estate import DEFAULT_SALT, salt_program, write_files


def start_lower(lower, upper):
    lower.start_master(syndic_master="127.0.0.1", syndic_master_port=upper.config["ret_port"])


def start_syndic(lower, upper, name, version=DEFAULT_SALT, **options):
    # The syndic reads the master's file, then this one. Its client for the lower master reads only this one.
    own = {"id": name, "pki_dir": str(lower.root / "syndic-pki"), "publish_port": upper.config["publish_port"]}
    write_files(lower.conf_dir, {"minion": json.dumps(lower.config | own | options)})
    return lower.daemon([salt_program(version, "salt-syndic"), "-c", str(lower.conf_dir)], "syndic.out")
