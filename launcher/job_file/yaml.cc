#include "launcher/job_file/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "base/json.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kDeepest = 8;
constexpr size_t kCostOfNode = 32;
constexpr size_t kLargestExpanded = 4 * kLargestYaml;

// yaml-cpp misreads some line ends and marks, and has no words for bad indentation.
Result<std::string> NormalisedUtf8(std::string text) {
  while (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  text = ReplaceAll(ReplaceAll(text, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\x1a')) text.pop_back();
  if (!text.ends_with('\n')) text += '\n';
  int number = 0;
  for (const std::string_view line : Split(text, '\n')) {
    ++number;
    const std::string_view content = Trim(line);
    if (content.empty() || content.starts_with('#')) continue;
    if (line.starts_with('\t'))
      return Error{"YAML cannot be indented with tabs; use spaces", number};
    if (content.starts_with(kNoBreakSpace)) return Error{"this is not indented", number};
  }
  return text;
}

// `<<: *anchor` adds the entries of a map, or of a list of maps, that this one lacks.
void Merge(YamlNode& map) {
  std::vector<YamlNode> sources;
  std::vector<YamlNode> items;
  std::set<std::string> keys;
  const auto name_of = [](const YamlNode& key) { return ReplaceAll(key.text, "_", "-"); };
  for (size_t at = 0; at + 1 < map.items.size(); at += 2) {
    YamlNode& key = map.items[at];
    YamlNode& value = map.items[at + 1];
    if (key.text == "<<" && value.kind == YamlNode::Kind::kMap) {
      sources.push_back(std::move(value));
    } else if (key.text == "<<" && value.kind == YamlNode::Kind::kList) {
      std::ranges::move(value.items, std::back_inserter(sources));
    } else {
      keys.insert(name_of(key));
      items.push_back(std::move(key));
      items.push_back(std::move(value));
    }
  }
  for (YamlNode& source : sources) {
    if (source.kind != YamlNode::Kind::kMap) {
      YAML::Mark mark;
      mark.line = source.line - 1;
      throw YAML::ParserException(mark, "<< takes maps, as in `<<: *defaults`");
    }
    for (size_t at = 0; at + 1 < source.items.size(); at += 2) {
      if (!keys.insert(name_of(source.items[at])).second) continue;
      items.push_back(std::move(source.items[at]));
      items.push_back(std::move(source.items[at + 1]));
    }
  }
  map.items = std::move(items);
}

class TreeBuilder : public YAML::EventHandler {
 public:
  explicit TreeBuilder(std::string_view text) : text_(text) {}

  YamlNode root;
  int last_scalar_line = 1;

 private:
  using Kind = YamlNode::Kind;
  struct Open {
    YamlNode node;
    YAML::anchor_t anchor;
    size_t size_before;
  };

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Begin(mark, Kind::kNull, anchor);
    End();
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    last_scalar_line = mark.line + 1;
    const bool is_quoted =
        tag == "!" && !text_.substr(std::min<size_t>(mark.pos, text_.size())).starts_with('!');
    if (tag != "?" && !is_quoted && !tag.starts_with("tag:yaml.org")) {
      throw YAML::ParserException(mark, "a leading ! starts a YAML tag; put the value in quotes");
    }
    Begin(mark, Kind::kText, anchor).text = value;
    Grow(mark, value.size());
    End();
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end())
      throw YAML::ParserException(mark, "an alias cannot be inside its own anchor");
    Grow(mark, found->second.second);
    Begin(mark, Kind::kNull, YAML::NullAnchor) = found->second.first;
    End();
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    Begin(mark, Kind::kList, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    Begin(mark, Kind::kMap, anchor);
  }
  void OnSequenceEnd() override { End(); }
  void OnMapEnd() override { End(); }

  void Grow(const YAML::Mark& mark, size_t bytes) {
    if ((size_ += bytes) > kLargestExpanded) {
      throw YAML::ParserException(
          mark, "with its aliases expanded, the file is over 4 MiB or 130,000 values");
    }
  }

  YamlNode& Begin(const YAML::Mark& mark, Kind kind, YAML::anchor_t anchor) {
    if (open_.size() == kDeepest)
      throw YAML::ParserException(mark, "this is nested more than 8 deep");
    open_.push_back({{kind, mark.line + 1}, anchor, size_});
    Grow(mark, kCostOfNode);
    return open_.back().node;
  }

  void End() {
    Open closed = std::move(open_.back());
    open_.pop_back();
    if (closed.node.kind == Kind::kMap) Merge(closed.node);
    if (closed.anchor != YAML::NullAnchor)
      anchored_[closed.anchor] = {closed.node, size_ - closed.size_before};
    (open_.empty() ? root : open_.back().node.items.emplace_back()) = std::move(closed.node);
  }

  std::string_view text_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, std::pair<YamlNode, size_t>> anchored_;
  size_t size_ = 0;
};

// yaml-cpp lets a quote that is never closed take the rest of a file, if that ends in a line break.
bool EndsInsideQuote(const std::string& bytes) {
  size_t end = bytes.find_last_not_of(std::string_view(" \t\r\n\0", 5)) + 1;
  if (bytes[end] == '\0') ++end;  // the other half of a UTF-16 unit
  std::istringstream stream(bytes.substr(0, end));
  try {
    TreeBuilder unused("");
    YAML::Parser(stream).HandleNextDocument(unused);
  } catch (const YAML::Exception& error) {
    return error.msg == YAML::ErrorMsg::EOF_IN_SCALAR;
  }
  return false;
}

}  // namespace

Result<YamlNode> ParseYaml(const std::string& bytes) {
  const bool is_utf8 = bytes.find('\0') == std::string::npos;  // yaml-cpp decodes the others
  RANKRUN_ASSIGN(const std::string text, is_utf8 ? NormalisedUtf8(bytes) : bytes);
  const int last_line = std::max(static_cast<int>(std::ranges::count(text, '\n')), 1);
  std::istringstream stream(text);
  try {
    YAML::Parser parser(stream);
    TreeBuilder first(is_utf8 ? std::string_view(text) : "");
    parser.HandleNextDocument(first);
    if (EndsInsideQuote(text)) return Error{"this quote is never closed", first.last_scalar_line};
    // Bounded, since yaml-cpp finds empty documents without end after some stray characters.
    for (int extra = 0; extra < 16; ++extra) {
      TreeBuilder next(text);
      if (!parser.HandleNextDocument(next)) return std::move(first.root);
      if (next.root.kind != YamlNode::Kind::kNull) {
        return Error{"a second document starts here; keep one job to a file", next.root.line};
      }
    }
    return Error{"there is stray text after the job", 1};
  } catch (const YAML::Exception& error) {
    const char* advice = Contains(error.msg, "illegal map value")
                             ? "; check the indentation, and quote a value that has ': '"
                         : Contains(error.msg, "unknown token")
                             ? "; put a value with ?, @, ` or brackets in quotes"
                             : "";
    return Error{Printable(error.msg) + advice, std::clamp(error.mark.line + 1, 1, last_line)};
  }
}

std::string YamlScalar(std::string_view text) {
  const bool is_plain =
      !text.empty() && text != "-" && !text.starts_with("---") && !text.ends_with(':') &&
      ToLower(text) != "null" && text[0] != ':' && text[0] != '%' && text[0] != ',' &&
      std::ranges::all_of(text, [](char c) {
        return std::isalnum(static_cast<unsigned char>(c)) != 0 || Contains("_-./=:%,+", {&c, 1});
      });
  return is_plain ? std::string(text) : Json(std::string(text)).Compact();
}

}  // namespace rankrun
