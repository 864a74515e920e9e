# Making the project's repository in the workspace. The variables and the git wrappers are in snapshots.sh.

# create OBJECT_FORMAT, with the shallow commits as input.
create() {
  set -e
  identity='[user]\n\tname = flowcage\n\temail = flowcage@localhost\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n'
  printf "$identity" >>"$HOME/.gitconfig"
  printf "$identity" >"${journal%/*}/.gitconfig"
  export GIT_DEFAULT_HASH="$1" GIT_DEFAULT_REF_FORMAT=files
  plain_git init -q --template= --bare "$journal"
  plain_git init -q --template= "$folder"
  mkdir "$repository/hooks" "$repository/info"
  echo "$journal/objects" >"$repository/objects/info/alternates"
  # The filters that a project names are the user's, and an image's own Git LFS would record only pointers.
  mkdir "$journal/info"
  echo '* -filter' >"$journal/info/attributes"
  echo '* -filter' >"$repository/info/attributes"
  shallow=$(cat)
  if [ -n "$shallow" ]; then
    echo "$shallow" >"$journal/shallow"
    echo "$shallow" >"$repository/shallow"
  fi
}

add_base() { cat >"$journal/objects/pack/pack-base.$1"; }

# git then commits a tree that has files whose content it lacks.
allow_missing_objects() {
  : >"$journal/objects/pack/pack-base.promisor"
  printf '[remote "origin"]\n\tpromisor = true\n' >>"$repository/config"
}

# add_filter, with filter.sh as input.
add_filter() {
  set -e
  cat >"$journal/filter.sh"
  for config in "$journal/config" "$repository/config"; do
    echo '[filter "flowcage"]' >>"$config"
    for step in clean smudge; do echo "$step = set -- $journal $step %f && . $journal/filter.sh" >>"$config"; done
    echo 'required = true' >>"$config"
  done
}

add_attributes() { cat >>"$journal/info/attributes" && cat "$journal/info/attributes" >"$repository/info/attributes"; }

# add_swaps, with lines of CLEANED PLAIN PATH as input.
add_swaps() {
  set -e
  mkdir "$journal/swaps"
  while read -r cleaned plain path; do
    printf '%s %s\n' "$plain" "$path" >>"$journal/swaps/smudge-$cleaned"
    printf '%s %s\n' "$cleaned" "$path" >>"$journal/swaps/clean-$plain"
  done
}

# add_overlooked FLAG TREE: the project's index has that flag on those files. Ours does not, so edits are recorded.
add_overlooked() { echo "$2" >"$journal/$1"; }

# add_absent TREE: both indexes have those files as skip-worktree, so they are neither written nor missed.
#
# There are no sparse patterns, which would hide new files too. The setting alone makes git 2.36 and later notice a file
# that a command has written after all. It would do that to the user's own skip-worktree files as well.
add_absent() {
  set -e
  echo "$1" >"$journal/absent"
  printf '[core]\n\tsparseCheckout = true\n' >>"$journal/config"
  [ -f "$journal/skip-worktree" ] || printf '[core]\n\tsparseCheckout = true\n' >>"$repository/config"
  our_git read-tree "$1"
  skip_absent
}

# set_flag GIT FLAG NAME: sets FLAG on those files of the tree kept under NAME that are in GIT's index.
set_flag() (
  [ -f "$journal/$3" ] || exit 0
  read -r tree <"$journal/$3"
  our_git ls-tree -rz --name-only "$tree" | "$1" update-index "--$2" -z --stdin 2>/dev/null && exit
  # One path that the index lacks fails them all.
  in_copy() (index=$own-flagged && our_git "$@")
  in_copy read-tree "$tree"
  "$1" diff-index --cached -z --name-only --diff-filter=D "$tree" | in_copy update-index --force-remove -z --stdin
  in_copy ls-files -z | "$1" update-index "--$2" -z --stdin
)

skip_absent() { set_flag our_git skip-worktree absent; }

after_index() {
  set_flag their_git skip-worktree skip-worktree
  set_flag their_git assume-unchanged assume-unchanged
}

# skip_missing TREE: before TREE is checked out, passes over what a sparse, partial clone lacks in its absent folders.
skip_missing() {
  [ -f "$journal/absent" ] && [ -f "$journal/objects/pack/pack-base.promisor" ] || return 0
  our_git -c core.quotePath=false diff-index --cached --diff-filter=DM "$1" |
    while IFS=' 	' read -r mode _ object _ _ path; do
      case $path in */*) [ -d "$folder/${path%/*}" ] || our_git cat-file -e "$object" ||
        our_git update-index --add --cacheinfo "${mode#:},$object,$path" --skip-worktree -- "$path" ;;
      esac
    done
}

# checked_out COMMIT: prints its tree, with the user's local content for the files that git overlooks.
checked_out() {
  set -e
  files=$(tree_of "$1")
  for flag in skip-worktree assume-unchanged; do
    [ -f "$journal/$flag" ] || continue
    read -r tree <"$journal/$flag"
    files=$(graft "$files" "$(joint_git mktree </dev/null)" "$tree")
  done
  echo "$files"
}

# The files of submodules have a repository of their own, which converts nothing.
submodules_git() {
  GIT_INDEX_FILE=$own.submodules plain_git -C "$folder" --git-dir="$journal/submodules" --work-tree=. \
    -c core.excludesFile="$repository/info/exclude" --literal-pathspecs "$@"
}

# add_submodules OBJECT_FORMAT TREE, with their paths as input.
add_submodules() {
  set -e
  GIT_DEFAULT_HASH=$1 plain_git init -q --template= --bare "$journal/submodules"
  cat >"$journal/submodules/paths"
  mkdir "$journal/submodules/info"
  echo '* -text -filter -ident !working-tree-encoding' >"$journal/submodules/info/attributes"
  echo "$journal/objects" >"$journal/submodules/objects/info/alternates"
  submodules_git read-tree --reset -u "$2"
  # A build that runs `git submodule update --init` then goes on, instead of failing to clone.
  their_git config -f .gitmodules --name-only --get-regexp '^submodule\..*\.path$' 2>/dev/null |
    while IFS= read -r key; do their_git config "${key%.path}.update" none; done
}

changed_in_submodules() {
  [ -f "$own.submodules" ] || return 0
  set --
  while IFS= read -r path; do set -- "$@" "$path"; done <"$journal/submodules/paths"
  [ "$#" != 0 ] || return 0
  submodules_git update-index -q --refresh >/dev/null
  submodules_git ls-files -z --modified --others --exclude-standard -- "$@"
}
