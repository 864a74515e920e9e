# The git work that begins and ends a worktree. The variables and the git wrappers are in snapshots.sh.

# The index of an earlier worktree. Worktrees share their unchanged files, so with it git need not read those again.
template=$journal_folder/template

# copy_checkout: fills a worktree that cannot share the checkout's files. Siblings may change those meanwhile.
copy_checkout() {
  command -v cp >/dev/null || { echo "it has no cp, which is in coreutils and BusyBox" >&2 && exit 1; }
  cp -a "$source/tmp/." /tmp/
  cp -a "$source/home/." "$HOME/"
  cp -a "$source/files/." "$folder/"
  return 0
}

# Safe to repeat, since a child may have removed any of it.
link_repository() {
  mkdir -p "$git_folder"
  echo ../.. >"$git_folder/commondir"
  echo "$folder/.git" >"$git_folder/gitdir"
  echo "only flowcage removes it" >"$git_folder/locked"
  [ -f "$folder/.git" ] || rm -rf "$folder/.git"
  echo "gitdir: $git_folder" >"$folder/.git"
}

# begin_worktree FILES: makes our index, given that the checkout had FILES. Only one view at a time may call it.
begin_worktree() {
  set -e
  link_repository
  for file in "$journal_folder"/checkout.*; do
    case ${file##*.} in index | staged | base | lock) ;; *) cat "$file" >"$own.${file##*.}" ;; esac
  done
  known=
  [ ! -s "$template.tree" ] || { read -r known <"$template.tree" && cat "$template" >"$own.index"; }
  if [ "$known" != "$1" ]; then
    our_git read-tree --reset "$1"
    skip_absent
    refresh
    : >"$template.tree"
    cat "$own.index" >"$template"
    echo "$1" >"$template.tree"
  fi
  mark_start
}

tree_of() { joint_git rev-parse --verify -q "$1^{tree}"; }
find_commit() { plain_git --git-dir="$repository" rev-parse --verify -q --end-of-options "$1^{commit}"; }

# graft BASE FROM TO: prints the tree BASE, with the paths that differ between FROM and TO as they are in TO.
graft() (
  set -e
  export GIT_INDEX_FILE="$own.graft"
  rm -f "$own.graft"
  joint_git read-tree "$1"
  changes=$(joint_git diff-tree -r --no-renames "$2" "$3")
  [ -z "$changes" ] || printf '%s\n' "$changes" |
    while IFS=' 	' read -r _ mode _ object _ path; do printf '%s %s\t%s\n' "$mode" "$object" "$path"; done |
    joint_git update-index --index-info
  joint_git write-tree --missing-ok
)

# files_of COMMIT START START_FILES: prints START_FILES, with what has changed from the commit START to COMMIT.
files_of() {
  set -e
  # Our repository needs its own copy of what the run has committed.
  tree_of "$1" | plain_git --git-dir="$repository" pack-objects -q --revs --local --missing=allow-any --stdout |
    add_snapshot
  graft "$3" "$2" "$1"
}

# commit_worktree BRANCH START START_FILES FILES: puts the change from START_FILES to FILES on BRANCH, whatever the
# child has checked out. Prints the commit after which its own work begins, and the last one.
commit_worktree() {
  set -e
  ref=refs/heads/$1 start=$2 start_files=$3 files=$4
  link_repository
  [ -f "$git_folder/HEAD" ] || echo "ref: $ref" >"$git_folder/HEAD"
  tip=$(their_git rev-parse -q --verify HEAD) || tip=$start
  work=$(graft "$start" "$start_files" "$files")
  others=$ref
  [ ! -e "$git_folder/MERGE_HEAD" ] || others="$others MERGE_HEAD"
  before=$(graft "$work" "$files" "$start_files")
  if [ "$before" != "$(tree_of "$start")" ]; then
    earlier=$start
    start=$(their_git commit-tree -p "$start" -m "Uncommitted changes that ${ref#refs/heads/} began with" "$before")
    if [ "$tip" = "$earlier" ]; then tip=$start; else others="$others $start"; fi
  fi
  set -- -p "$tip"
  for other in $others; do
    if their_git rev-parse -q --verify "$other" >/dev/null && ! their_git merge-base --is-ancestor "$other" "$tip"; then
      set -- "$@" -p "$other"
    fi
  done
  if [ "$#" != 2 ] || [ "$work" != "$(tree_of "$tip")" ]; then
    # If the child committed the checkout's changes too, this takes them out again. With START as its first parent,
    # that does not pass for the child's work.
    [ "$(graft "$tip" "$start_files" "$before")" = "$(tree_of "$tip")" ] || set -- -p "$start" "$@"
    tip=$(their_git commit-tree "$@" -m "Keep the work left in ${ref#refs/heads/}" "$work")
  fi
  their_git update-ref "$ref" "$tip"
  echo "$start $tip"
}

# forget_worktree NAME: runs in the checkout.
forget_worktree() { rm -rf "$repository/worktrees/$1" "$journal_folder/tree-$1"[.-]*; }
