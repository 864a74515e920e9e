# Recording and restoring the files of this shell's view.
#
# Files are recorded through a repository of our own, with an index for each view. So what a command does to the
# project's index, hooks or configuration does not change what is recorded.

journal=$journal_folder/git index=
if [ "$view" = . ]; then
  git_folder=$repository own=$journal_folder/checkout
else
  git_folder=$repository/worktrees/$view own=$journal_folder/tree-$view
fi

plain_git() {
  HOME=$journal_folder LC_ALL=C git -c core.fsmonitor=false -c core.hooksPath=/dev/null "$@"
}

# These three act on the view: with our index, with the project's own repository, and with the objects of both.
our_git() {
  GIT_INDEX_FILE=${index:-$own.index} plain_git -C "$folder" --git-dir="$journal" --work-tree=. \
    -c core.excludesFile="$repository/info/exclude" "$@"
}

their_git() {
  plain_git -C "$folder" --git-dir="$git_folder" --work-tree=. "$@"
}

joint_git() {
  GIT_ALTERNATE_OBJECT_DIRECTORIES=$repository/objects plain_git --git-dir="$journal" "$@"
}

# Only one request at a time uses a view's indexes, so any lock was left by a git that was killed.
remove_locks() {
  for lock in "$own".*.lock; do [ ! -e "$lock" ] || rm -f "$lock"; done
}

# remove_git_locks [FOLDER]: those of the project's repository, which a git that we killed has left.
remove_git_locks() {
  for path in "${1:-$repository}"/*; do
    case $path in
    "$repository/objects") ;;
    *.lock) rm -f "$path" ;;
    *) [ -L "$path" ] || [ ! -d "$path" ] || remove_git_locks "$path" ;;
    esac
  done
}

add_snapshot() { plain_git --git-dir="$journal" unpack-objects -q; }
set_refs() { plain_git --git-dir="$repository" update-ref --create-reflog --stdin; }
list_refs() { plain_git --git-dir="$repository" for-each-ref --format='%(objectname) %(refname)'; }
refresh() { our_git update-index -q --refresh >/dev/null || :; }

# restore_files FILES: makes the view's files that tree. Ignored files stay, and unchanged ones keep their times.
restore_files() {
  set -e
  remove_locks
  [ ! -f "$own.index" ] || refresh
  skip_missing "$1"
  our_git -c checkout.workers=2 read-tree --reset -u "$1"
}

# remove_unrecorded: deletes the files that are not in our index, unless git ignores them.
remove_unrecorded() { our_git clean -fq -d; }

# restore_index HEAD STAGED FILES: makes the project's own index from ours, which has FILES.
restore_index() {
  set -e
  printf '%s\n' "$1" >"$git_folder/HEAD"
  cat "$own.index" >"$git_folder/index"
  [ "$2" = "$3" ] || their_git read-tree --reset "$2"
  after_index
}

# scan: the view's HEAD, its staged tree, then the files that differ from our index.
# Each comes after a letter and a space: ? if it is new, C if changed, R if removed. Last come those in submodules.
scan() {
  remove_locks
  head=
  [ -f "$git_folder/HEAD" ] && read -r head <"$git_folder/HEAD"
  printf '%s\n' "$head"
  # Use a copy, since a child may be using the index. During a merge conflict the index holds no tree.
  [ -f "$git_folder/index" ] && cat "$git_folder/index" >"$own.staged" &&
    GIT_INDEX_FILE=$own.staged joint_git write-tree --missing-ok 2>/dev/null || echo
  changed=
  our_git update-index --refresh >/dev/null || changed='--modified --deleted'
  our_git ls-files -z -t --others $changed --exclude-standard || exit
  printf '\0'
  changed_in_submodules
}

# ignored_among PATH...: those that git ignores, and that our index lacks.
ignored_among() { our_git --literal-pathspecs ls-files -z -oi --exclude-standard -- "$@"; }
recorded_though_ignored() { our_git ls-files -z -ci --exclude-standard; }

# sizes, with one path on each line of the input.
sizes() {
  set -f
  IFS=$nl
  cd "$folder" && stat -c '%s %f %n' -- $(cat)
}

# These two take paths as input.
add_files() { our_git -c core.safecrlf=false update-index --add --remove --replace -z --stdin; }
drop_files() { our_git update-index --force-remove -z --stdin; }
add_excludes() { cat >>"$repository/info/exclude"; }
write_files() { our_git write-tree --missing-ok; }

diff_files() { joint_git diff-tree -r -z --no-renames --ignore-submodules=none "$1" "$2"; }

# edit_files TREE, with what `update-index --index-info` takes as input: prints that tree with those entries.
edit_files() {
  set -e
  index=$own.graft
  remove_locks
  our_git read-tree "$1"
  our_git update-index -z --index-info
  write_files
}

# follow_ignores BASE_FILES: an ignored file is recorded only if git tracks it, or the user gave it.
follow_ignores() {
  (index=$own.base && our_git read-tree "$1")
  recorded_though_ignored | drop_files
  for listed in "$own.base" "$own.staged"; do
    (index=$listed && recorded_though_ignored) | add_files
  done
}

# pack BASE..., with the wanted objects and those not wanted (^) as input. Deltas may refer to the BASEs.
pack() {
  joint_git rev-list --objects --ignore-missing --missing=allow-any --stdin >"$journal_folder/wanted" || exit
  { for base; do echo "-$base"; done; cat "$journal_folder/wanted"; } |
    joint_git pack-objects -q --stdout --delta-base-offset
}

# Ignored files count as output if they were written after this.
mark_start() { echo >"$own-began"; }
list_ignored() { our_git ls-files -z -oi --exclude-standard --directory; }

# new_ignored PATH...: the ignored files there that were written since `mark_start`, one on each line.
new_ignored() {
  cd "$folder" && our_git -c core.quotePath=false --literal-pathspecs ls-files -oi --exclude-standard -- "$@" |
    while IFS= read -r path; do [ "$own-began" -nt "$path" ] || printf '%s\n' "$path"; done
}

# write_ignored [TREE], with paths as input: prints a tree of those files, and the rest of TREE.
write_ignored() {
  set -e
  index=$own-ignored
  our_git read-tree "${1:---empty}"
  add_files
  write_files
}
