//! Salt's configuration files as typed settings, and the one table of Salt's options.
