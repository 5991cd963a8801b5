#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.h"

#ifdef __APPLE__
#include <mach/mach.h>
#endif

namespace wholebatch {

#ifdef __APPLE__

int64_t free_host_bytes() {
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  host_statistics64(mach_host_self(), HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages),
                    &count);
  return (int64_t{pages.free_count} + pages.inactive_count) * sysconf(_SC_PAGESIZE);
}

#else

namespace {

namespace fs = std::filesystem;

/// The number after `key` in a file, or with no key the number that the file starts with.
std::optional<int64_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
  const char* prefix;  ///< Of this version's line in /proc/self/cgroup, after the first colon.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* cache;
};

constexpr CgroupFiles kVersion1{":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_inactive_file"};
constexpr CgroupFiles kVersion2{"::/", "/sys/fs/cgroup", "memory.max", "memory.current",
                                "inactive_file"};

struct Cgroup {
  const CgroupFiles* files;
  fs::path folder;
};

/// The process's groups, and those above them, that have a limit.
std::vector<Cgroup> limited_cgroups() {
  std::vector<Cgroup> limited;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles* files : {&kVersion1, &kVersion2}) {
      const std::string prefix = files->prefix;
      const size_t at = line.find(prefix);
      if (at != line.find(':') || at == std::string::npos) {
        continue;
      }
      for (fs::path group = fs::path(line.substr(at + prefix.size())).relative_path();;
           group = group.parent_path()) {
        const fs::path folder = files->mount / group;
        if (read_number(folder / files->limit).value_or(INT64_MAX) < INT64_MAX / 2) {
          limited.push_back({files, folder});
        }
        if (group.empty()) {
          break;
        }
      }
    }
  }
  return limited;
}

}  // namespace

int64_t free_host_bytes() {
  // Every block asks, and the search takes longer than a small step.
  static const std::vector<Cgroup> groups = limited_cgroups();
  const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  int64_t free = kibibytes ? *kibibytes << 10 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& [files, folder] : groups) {
    const int64_t limit = read_number(folder / files->limit).value_or(INT64_MAX);
    const int64_t cache = read_number(folder / "memory.stat", files->cache).value_or(0);
    const int64_t used = read_number(folder / files->usage).value_or(0);
    free = std::min(free, limit - std::max<int64_t>(used - cache, 0));
  }
  return std::max<int64_t>(free, 0);
}

#endif

}  // namespace wholebatch
