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
  shallow=$(cat)
  if [ -n "$shallow" ]; then
    echo "$shallow" >"$journal/shallow"
    echo "$shallow" >"$repository/shallow"
  fi
}

add_base() { cat >"$journal/objects/pack/pack-base.$1"; }

after_index() { :; }

changed_in_submodules() { :; }
