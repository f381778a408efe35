#!/bin/sh
# Stands in for cc in the processes that tests start, most of which build the same few libraries.
# REAL_CC is run once for each source and command line, and BUILT_LIBRARIES keeps what it made.
set -e
case "$*" in *" -x c - -o "*" -lm") ;; *) exec "$REAL_CC" "$@" ;; esac
for argument; do [ "$previous" = -o ] && output=$argument; previous=$argument; done
source=$(cat)
all=$*
kept=$BUILT_LIBRARIES/$(printf '%s\n' "${all% -o *}" "$source" | sha256sum | cut -c-64)
[ -f "$kept" ] && exec cp "$kept" "$output"
printf '%s\n' "$source" | "$REAL_CC" "$@"
cp "$output" "$kept.$$" && mv "$kept.$$" "$kept"
