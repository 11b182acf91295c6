-- Fit the notebooks' tables, code, equations and pictures to a web page. site.css does the rest.
local text = pandoc.utils.stringify
local SENTENCE, PHONE = 36, 40 -- characters: a cell that reads as prose, and a row that fits a phone

local function longest_word(cell)
  local longest = 0
  for word in text(cell.contents):gmatch("%S+") do longest = math.max(longest, utf8.len(word)) end
  return longest
end

-- On a phone the rows of a wide table are stacked, so each cell needs its column's name.
function Table(table)
  local head = table.head.rows[1]
  if not head or #head.cells < #table.colspecs or table.classes:includes("dataframe") then return end
  local widths, prose = head.cells:map(longest_word), false
  for _, body in ipairs(table.bodies) do
    for _, row in ipairs(body.body) do
      for at, cell in ipairs(row.cells) do
        widths[at] = math.max(widths[at], longest_word(cell))
        prose = prose or #text(cell.contents) > SENTENCE
        cell.attr.attributes["data-column"] = text(head.cells[at].contents)
      end
    end
  end
  local width = 0
  for _, each in ipairs(widths) do width = width + each + 1 end
  if prose or width > PHONE then table.classes:insert("stacked") end
  return table
end

-- A flag must not break after its dashes.
function Code(code)
  if #code.text <= 24 and code.text:find("-", 1, true) then code.classes:insert("whole") end
  return code
end

-- Jupyter's `!` and `%%writefile` become labels, so that what is copied can be pasted into a shell or a file.
function CodeBlock(block)
  if block.classes[1] ~= "python" then return end
  local name, contents = block.text:match("^%%%%writefile (%S+)\n(.*)")
  if name then
    block.text, block.classes[1], block.attributes["data-label"] = contents, name:match("%w+$"), name
  elseif block.text:match("^!") then
    block.text, block.classes[1], block.attributes["data-label"] = block.text:sub(2):gsub("\n!", "\n"), "bash", "Shell"
  end
  return block
end

local OPENS = pandoc.List({ "{", "(", "\\left", "\\begin" })
local CLOSES = pandoc.List({ "}", ")", "\\right", "\\end" })

-- The pieces of a formula, cut before each `+` that no bracket holds.
local function terms(tex)
  local found, depth, start = pandoc.List(), 0, 1
  for at in tex:gmatch("()[\\{}()+]") do
    local token = tex:match("^\\%a+", at) or tex:sub(at, at)
    depth = depth + (OPENS:includes(token) and 1 or CLOSES:includes(token) and -1 or 0)
    if token == "+" and depth == 0 then
      found:insert(tex:sub(start, at - 1))
      start = at
    end
  end
  found:insert(tex:sub(start))
  return found:map(function(term, at) return pandoc.Math("DisplayMath", (at > 1 and "{}" or "") .. term) end)
end

-- MathML never breaks a line, so a display is cut into formulas at each \quad, and those into terms.
function Math(math)
  if math.mathtype ~= "DisplayMath" or math.text:find("\\begin", 1, true) then return end
  local formulas = pandoc.List()
  for tex in math.text:gsub("\\q?quad", "\0"):gmatch("[^\0]+") do
    if tex:match("%S") then formulas:insert(pandoc.Span(terms(tex))) end
  end
  return pandoc.Span(formulas, { class = "formulas" })
end

function Image(image)
  image.attributes.onclick = "this.classList.toggle('enlarged')"
  return image
end

-- For any HTML output, even a DataFrame's, Quarto loads require.js and jQuery from a CDN. No page needs them.
function Meta(meta)
  local function needed(include) return not pandoc.write(pandoc.Pandoc(include), "html"):find("requirejs", 1, true) end
  meta["header-includes"] = meta["header-includes"] and pandoc.List.filter(meta["header-includes"], needed)
  return meta
end
