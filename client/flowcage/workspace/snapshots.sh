# The git work inside the workspace. A TREE is `.` for the checkout, or the name of a worktree.
#
# Files are recorded through a repository of our own, with an index for each tree. So what a command does to the
# checkout's index, hooks or configuration does not change what is recorded.

checkout=/workspace/repo
journal=/journal/git

locate() {
  index=
  if [ "$1" = . ]; then
    folder=$checkout git_folder=$checkout/.git own=/journal/checkout
  else
    folder=/workspace/worktrees/$1 git_folder=$checkout/.git/worktrees/$1 own=/journal/tree-$1
  fi
  # Only one request at a time uses our indexes, so any lock was left by a git that was killed.
  for lock in "$own".*.lock; do [ ! -e "$lock" ] || rm -f "$lock"; done
}

plain_git() {
  HOME=/journal LC_ALL=C git -c core.fsmonitor=false -c core.hooksPath=/dev/null "$@"
}

# These three act on the located tree: with our index, with the tree's own repository, and with the objects of both.
our_git() {
  GIT_INDEX_FILE=${index:-$own.index} plain_git -C "$folder" --git-dir="$journal" --work-tree=. \
    -c core.excludesFile="$checkout/.git/info/exclude" "$@"
}

their_git() {
  plain_git -C "$folder" --git-dir="$git_folder" --work-tree=. "$@"
}

joint_git() {
  GIT_ALTERNATE_OBJECT_DIRECTORIES=$checkout/.git/objects plain_git --git-dir="$journal" "$@"
}

missing_programs() {
  for program in git cat head mkdir rm stat; do command -v "$program" >/dev/null || echo "$program"; done
}

# create OBJECT_FORMAT, with the shallow commits as input.
create() {
  set -e
  mkdir -p "$HOME" /workspace/worktrees
  identity='[user]\n\tname = flowcage\n\temail = flowcage@localhost\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n'
  printf "$identity" >"$HOME/.gitconfig"
  printf "$identity" >/journal/.gitconfig
  export GIT_DEFAULT_HASH="$1" GIT_DEFAULT_REF_FORMAT=files
  plain_git init -q --template= --bare "$journal"
  plain_git init -q --template= "$checkout"
  mkdir "$checkout/.git/hooks" "$checkout/.git/info"
  echo "$journal/objects" >"$checkout/.git/objects/info/alternates"
  shallow=$(cat)
  if [ -n "$shallow" ]; then
    echo "$shallow" >"$journal/shallow"
    echo "$shallow" >"$checkout/.git/shallow"
  fi
}

add_base() { cat >"$journal/objects/pack/pack-base.$1"; }
add_snapshot() { plain_git --git-dir="$journal" unpack-objects -q; }
set_refs() { plain_git -C "$checkout" update-ref --create-reflog --stdin; }

# restore TREE HEAD STAGED FILES
restore() {
  set -e
  locate "$1"
  if [ "$1" != . ] && [ ! -d "$git_folder" ]; then
    mkdir -p "$git_folder" "$folder"
    echo ../.. >"$git_folder/commondir"
    echo "$folder/.git" >"$git_folder/gitdir"
    echo "gitdir: $git_folder" >"$folder/.git"
  fi
  printf '%s\n' "$2" >"$git_folder/HEAD"
  our_git -c checkout.workers=2 read-tree --reset -u "$4"
  cat "$own.index" >"$git_folder/index"
  [ "$3" = "$4" ] || their_git read-tree --reset "$3"
}

list_refs() { plain_git --git-dir="$checkout/.git" for-each-ref --format='%(objectname) %(refname)'; }

# scan TREE: its HEAD, its staged tree, then the files that differ from our index. Status 3 if a worktree is gone.
scan() {
  locate "$1"
  [ "$1" = . ] || { [ -d "$folder" ] && [ -d "$git_folder" ]; } || exit 3
  [ -d "$folder" ] || mkdir -p "$folder"
  head=
  [ -f "$git_folder/HEAD" ] && read -r head <"$git_folder/HEAD"
  printf '%s\n' "$head"
  # Use a copy, since a child may be using the index. During a merge conflict the index holds no tree.
  [ -f "$git_folder/index" ] && cat "$git_folder/index" >"$own.staged" &&
    GIT_INDEX_FILE=$own.staged joint_git write-tree 2>/dev/null || echo
  modified=
  our_git update-index --refresh >/dev/null || modified=--modified
  our_git ls-files -z -t --others $modified --exclude-standard
}

# sizes TREE, with paths as input.
sizes() {
  locate "$1"
  set -f
  IFS=$nl
  cd "$folder" && stat -c '%s %n' -- $(cat)
}

# add_files TREE OPTION, with pathspecs as input. Status 1 if some file could not be read.
add_files() {
  locate "$1"
  our_git -c core.safecrlf=false add "$2" --ignore-errors --pathspec-from-file=- --pathspec-file-nul
}

# follow_ignores TREE BASE_FILES: an ignored file is recorded only if git tracks it, or the user gave it.
follow_ignores() {
  locate "$1"
  (index=$own.base && our_git read-tree "$2")
  our_git ls-files -z -ci --exclude-standard | our_git update-index -z --force-remove --stdin
  for listed in "$own.base" "$own.staged"; do
    (index=$listed && our_git ls-files -z -ci --exclude-standard) | our_git update-index -z --add --remove --stdin
  done
}

write_files() {
  locate "$1"
  our_git write-tree
}

# pack BASE..., with the wanted objects and those not wanted (^) as input. Deltas may refer to the BASEs.
pack() {
  joint_git rev-list --objects --ignore-missing --stdin >/journal/wanted || exit
  { for base; do echo "-$base"; done; cat /journal/wanted; } | joint_git pack-objects -q --stdout --delta-base-offset
}

# branch_worktree BRANCH: makes it at the checkout's HEAD unless it exists, and prints its tree.
branch_worktree() {
  set -e
  locate .
  their_git rev-parse -q --verify "refs/heads/$1" >/dev/null || their_git branch --no-track "$1" HEAD
  files=$(their_git rev-parse "refs/heads/$1^{tree}")
  # Our repository needs its own copy of what the run has committed.
  echo "$files" | their_git pack-objects -q --revs --local --stdout | add_snapshot
  echo "$files"
}

checkout_commit() { plain_git --git-dir="$checkout/.git" rev-parse HEAD 'HEAD^{tree}'; }

# commit_worktree TREE BRANCH FILES: whatever the child has checked out, its work ends up on BRANCH.
commit_worktree() {
  set -e
  locate "$1"
  ref=refs/heads/$2 files=$3
  tip=$(their_git rev-parse --verify HEAD)
  set -- -p "$tip"
  for other in "$ref" MERGE_HEAD; do
    if their_git rev-parse -q --verify "$other" >/dev/null && ! their_git merge-base --is-ancestor "$other" "$tip"; then
      set -- "$@" -p "$other"
    fi
  done
  if [ "$#" != 2 ] || [ "$files" != "$(their_git rev-parse "$tip^{tree}")" ]; then
    tip=$(their_git commit-tree "$@" -m "Keep the work left in ${ref#refs/heads/}" "$files")
  fi
  their_git update-ref "$ref" "$tip"
  their_git symbolic-ref HEAD "$ref"
  their_git reset -q
  echo "$tip"
}

# remove_worktree TREE [BRANCH]
remove_worktree() {
  locate "$1"
  rm -rf "$folder" "$git_folder" "$own.index" "$own.staged" "$own.base"
  [ -z "$2" ] || plain_git --git-dir="$checkout/.git" update-ref -d "refs/heads/$2"
}

# read_file PATH BYTES
read_file() {
  [ -e "$1" ] || exit 2
  [ -f "$1" ] || exit 21
  head -c "$2" -- "$1"
}

# write_file PATH, with its content as input. A draft is written first, so that a full disk leaves the old file intact.
write_file() {
  [ -d "$1" ] && exit 21
  draft=/workspace/.draft-$$ copy=/journal/draft-$$
  mkdir -p -- "${1%/*}/" && cat >"$copy" && cat "$copy" >"$draft" && rm "$draft" && cat "$copy" >"$1"
  status=$?
  rm -f "$draft" "$copy"
  exit "$((status > 0))"
}
